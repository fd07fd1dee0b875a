//! Awkward schemas and changes, from `tests/cases`. The target must end equal to the source.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use syncline_lab::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    /// Into a target with no schema, unless the case has its own.
    Live,
    Backlog,
    /// As a backlog, in import groups.
    ByTable,
}

/// The parts of a case, each after a line `-- @name`.
fn sections(text: &str) -> BTreeMap<&str, &str> {
    text.split("\n-- @").skip(1).map(|part| part.split_once(char::is_whitespace).unwrap()).collect()
}

fn play(case: &BTreeMap<&str, &str>, here: &Arc<Postgres>, there: &Arc<Postgres>, way: Way) {
    let part = |name: &str| case.get(name).copied().unwrap_or_default();
    let source = here.database(&format!("{}\n{}", part("schema"), part("source")));
    let target = there.database(&if way == Way::Live && !case.contains_key("target") {
        String::new()
    } else {
        format!("{}\n{}", part("schema"), part("target"))
    });
    let mut node = Node::defined(&source, &target, if way == Way::ByTable { "import.method = 'table'" } else { "" });
    node.wait();
    let backlog = matches!(way, Way::Backlog | Way::ByTable);
    if backlog {
        node.halt();
    }
    source.sql(part("changes"));
    if backlog {
        node.start();
    }
    node.wait();
    assert_equal(&source, &target, part("check"));
    node.ok(&["drop", "main", "--yes"]);
}

fn play_all(prefix: &str, source: &Path, target: &Path, ways: &[Way]) {
    let (here, there) = (Postgres::of(source, ""), Postgres::of(target, ""));
    let (major, mut played) = (here.major().min(there.major()), 0);
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases")).unwrap() {
        let (name, path) = entry.map(|entry| (entry.file_name().into_string().unwrap(), entry.path())).unwrap();
        let text = std::fs::read_to_string(path).unwrap();
        let case = sections(&text);
        if name.starts_with(prefix) && case.get("requires").is_none_or(|least| major >= least.trim().parse().unwrap()) {
            for way in ways {
                println!("{name}, {way:?}, from {} to {}", source.display(), target.display());
                play(&case, &here, &there, *way);
                played += 1;
            }
        }
    }
    assert!(played > 0);
}

/// An older version, where there is one, is the source of the plain backlog, and a further target.
fn play_kind(prefix: &str) {
    let all = installations();
    play_all(prefix, &all[0], &all[0], &[Way::Live, Way::ByTable]);
    play_all(prefix, &all[all.len() - 1], &all[0], &[Way::Backlog]);
    all[1..].iter().for_each(|older| play_all(prefix, &all[0], older, &[Way::Live]));
}

#[test]
fn rows() {
    play_kind("rows-");
}

#[test]
fn types() {
    play_kind("types-");
}

#[test]
fn tables() {
    play_kind("tables-");
}

#[test]
fn sequences() {
    play_kind("seq-");
}

#[test]
fn schema_changes() {
    play_kind("ddl-");
}
