//! The source's schema, as `pg_dump` writes it, cut into its objects so that the worker can choose among them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Stdio;

use syncline_common::definition::Link;
use syncline_common::host::Context;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::{Client, catalog, programs, quote};
use syncline_common::supply::SchemaObject;
use syncline_common::{Fault, Result, blocking};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::inventory::Inventory;
use crate::mapping::create;

/// The catalog `pg_class`, as a dump's headings number it.
const RELATIONS: u32 = 1259;
/// Objects that belong to the source as a server, or that would act on the target's own statements.
const NEVER: [&str; 6] = [
    "EVENT TRIGGER",
    "USER MAPPING",
    "PUBLICATION",
    "PUBLICATION TABLE",
    "PUBLICATION TABLES IN SCHEMA",
    "SUBSCRIPTION",
];

/// The folder with a `pg_dump` that can read a server of this version.
pub async fn programs_for(major: u32) -> Result<PathBuf> {
    let cause = format!("none of version {major} or later is in PG_BIN, on the PATH or in the usual places");
    blocking(move || programs::find("pg_dump", major)).await.ok_or(Fault::Program { program: "pg_dump".into(), cause })
}

pub async fn schema(client: &mut Client, context: &Context) -> Result<Vec<SchemaObject>> {
    let link = &context.assignment().definition;
    let major = catalog::facts(client).await?.major;
    let folder = programs_for(major).await?;
    let inventory = Inventory::take(client, link, &context.assignment().id).await?;
    let mut dump = Command::new(folder.join("pg_dump"));
    dump.args(["--format=custom", "--compress=0", "--schema-only", "--encoding=UTF8", "--exclude-schema=syncline"]);
    dump.args(["--no-privileges", "--no-publications", "--no-subscriptions", "--no-security-labels"]);
    // pg_dump locks each table that it dumps, for which it must be able to read it.
    let unwanted = inventory.relations.iter().filter(|relation| match relation.kind {
        'r' | 'p' => !(relation.covered && relation.readable && relation.reachable),
        'S' => !relation.covered && relation.parent.is_some(),
        _ => false,
    });
    dump.args(unwanted.map(|relation| format!("--exclude-table={}", relation.name.sql())));
    context.server()?.aim(&mut dump);
    let archive = run("pg_dump", &mut dump, &[]).await?;
    let mut restore = Command::new(folder.join("pg_restore"));
    restore.args(["--verbose", "--no-owner", "--no-tablespaces", "--file=-"]);
    let script = String::from_utf8_lossy(&run("pg_restore", &mut restore, &archive).await?).into_owned();
    let mut objects = split(&script);
    for (object, relation) in &mut objects {
        let relation = relation.and_then(|id| inventory.get(id));
        object.relation = relation.map(|relation| relation.name.clone());
        object.linked = relation.is_some_and(|relation| relation.linked_table() || relation.linked_sequence());
    }
    let bindings =
        |id: u32| inventory.bindings.of(id).iter().filter(|binding| !binding.keeps_shape).collect::<Vec<_>>();
    let ids: Vec<u32> = inventory.tables().map(|table| table.id).filter(|id| !bindings(*id).is_empty()).collect();
    let shapes = |table: Table| (table.id, bindings(table.id).iter().map(|binding| binding.describe(&table)).collect());
    let reshaped = catalog::describe(client, ids).await?.into_iter().map(shapes).collect();
    Ok(select(create::reshape(objects, &reshaped, &inventory.reshaped()), link))
}

async fn run(program: &str, command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let failed = |cause: String| Fault::Program { program: program.into(), cause };
    command.env("LC_ALL", "C").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| failed(error.to_string()))?;
    let stdin = child.stdin.take();
    // A program that stops reading says why in its own output.
    let feed = async { Some(stdin?.write_all(input).await) };
    let output = tokio::join!(feed, child.wait_with_output()).1.map_err(|error| failed(error.to_string()))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let cause = quote::one_line(said.lines().find(|line| line.contains("error")).unwrap_or(&said));
    match output.status.success() {
        true => Ok(output.stdout),
        false if cause.contains("connection") || cause.contains("does not exist") => {
            Err(Fault::Disconnected { side: syncline_common::Side::Source, cause })
        }
        false => Err(failed(cause)),
    }
}

/// Keeps what lies in the schemas that the link's patterns can match, and all that this depends on.
fn select(mut objects: Vec<SchemaObject>, link: &Link) -> Vec<SchemaObject> {
    let is_fence = |object: &SchemaObject| object.kind == "TRIGGER" && object.tag.contains(" syncline_fence_");
    objects.retain(|object| !NEVER.contains(&object.kind.as_str()) && !is_fence(object));
    let Some(patterns) = &link.tables else { return objects };
    let mut wanted = BTreeSet::new();
    // An object comes after those that it depends on.
    for object in objects.iter().rev() {
        let near = object.schema != "-" && patterns.iter().any(|pattern| pattern.matches_schema(&object.schema));
        if near || object.linked || object.kind == "EXTENSION" || wanted.contains(&object.id) {
            wanted.insert(object.id);
            wanted.extend(&object.depends_on);
        }
    }
    // The indexes and constraints of a wanted table come with it, whatever its schema.
    let tables: BTreeSet<u32> =
        objects.iter().filter(|one| one.kind == "TABLE" && wanted.contains(&one.id)).map(|one| one.id).collect();
    objects.retain(|object| {
        wanted.contains(&object.id)
            || (object.relation.is_none() && object.depends_on.iter().any(|id| tables.contains(id)))
    });
    objects
}

/// Cuts a verbose script at its headings. Each object comes with its id in `pg_class`, if it has one.
fn split(script: &str) -> Vec<(SchemaObject, Option<u32>)> {
    let (mut objects, mut quoting, mut access_method) = (Vec::<(SchemaObject, _)>::new(), Quoting::default(), "");
    for line in script.split_inclusive('\n') {
        if quoting.0.is_none() {
            if let Some(heading) = line.strip_prefix("-- TOC entry ") {
                let numbers: Vec<u32> = heading.split([' ', ')']).filter_map(|word| word.parse().ok()).collect();
                if let [id, catalog, oid] = numbers[..] {
                    objects
                        .push((SchemaObject { id, ..SchemaObject::default() }, (catalog == RELATIONS).then_some(oid)));
                }
            } else if let (Some(comment), Some((object, _))) = (line.strip_prefix("-- "), objects.last_mut()) {
                read_heading(object, comment.trim_end());
                if object.sql.is_empty() && ["TABLE", "MATERIALIZED VIEW"].contains(&object.kind.as_str()) {
                    object.sql = access_method.replacen("SET", "SET LOCAL", 1);
                }
            } else if line.starts_with("SET default_table_access_method = ") {
                access_method = line;
                continue;
            }
            if line.starts_with("--") || line.starts_with('\\') || line == "\n" {
                continue;
            }
        }
        quoting.pass(line);
        if let Some((object, _)) = objects.last_mut() {
            object.sql += line;
        }
    }
    objects
}

fn read_heading(object: &mut SchemaObject, comment: &str) {
    if let Some(ids) = comment.strip_prefix("Dependencies: ") {
        object.depends_on = ids.split(' ').filter_map(|id| id.parse().ok()).collect();
    } else if let Some((tag, rest)) = comment.strip_prefix("Name: ").and_then(|rest| rest.rsplit_once("; Type: "))
        && let Some((kind, rest)) = rest.split_once("; Schema: ")
    {
        let schema = rest.rsplit_once("; Owner: ").map_or(rest, |(schema, _)| schema);
        (object.tag, object.kind, object.schema) = (tag.into(), kind.into(), schema.into());
    }
}

/// The text that will close the string, name or function body that a script is in. A line in there is never a heading.
#[derive(Default)]
struct Quoting<'a>(Option<&'a str>);

impl<'a> Quoting<'a> {
    fn pass(&mut self, mut text: &'a str) {
        loop {
            if let Some(closing) = self.0 {
                let Some((_, rest)) = text.split_once(closing) else { return };
                (self.0, text) = (None, rest);
            }
            let Some(start) = text.find(['\'', '"', '$']) else { return };
            let (before, rest) = text.split_at(start);
            let in_word = |c: char| c.is_alphanumeric() || c == '_';
            let length =
                match rest.strip_prefix('$').map(|tag| tag.trim_start_matches(|c: char| c.is_alphabetic() || c == '_'))
                {
                    None => Some(1),
                    Some(after) if after.starts_with('$') && !before.ends_with(in_word) => {
                        Some(rest.len() - after.len() + 1)
                    }
                    Some(_) => None,
                };
            (self.0, text) = (length.map(|length| &rest[..length]), &rest[length.unwrap_or(1)..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heading_inside_a_body_or_a_name_is_part_of_it() {
        let function = "CREATE FUNCTION f(int) RETURNS int AS $_$ SELECT $1 -- it's $$\n\
                        -- TOC entry 9 (class 0 OID 0)\n\n$_$;\n";
        let table = "CREATE TABLE \"a\"\"\n-- b\" (c text DEFAULT '''\n\\x');\n";
        let script = format!(
            "\\restrict k\nSET a = 1;\n--\n-- TOC entry 1 (class 1255 OID 7)\n\
             -- Name: f(integer); Type: FUNCTION; Schema: public; Owner: -\n--\n\n{function}\n\
             SET default_table_access_method = heap;\n-- TOC entry 2 (class 1259 OID 8)\n-- Dependencies: 1\n\
             -- Name: a; Type: TABLE; Schema: s; Owner: -\n-- Data Pos: 0\n{table}-- Completed\n\\unrestrict k\n"
        );
        let [(first, None), (second, Some(8))] = &split(&script)[..] else { panic!("{:?}", split(&script)) };
        assert_eq!((&*first.kind, &*first.sql), ("FUNCTION", function));
        assert_eq!((&*second.schema, &second.depends_on[..]), ("s", &[1][..]));
        assert_eq!(second.sql, format!("SET LOCAL default_table_access_method = heap;\n{table}"));
    }
}
