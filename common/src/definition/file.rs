//! Reading a definition file, with errors that show the line.

use std::io::Read;
use std::path::Path;

use bytesize::ByteSize;

use super::Definitions;
use crate::pg::quote;
use crate::{Fault, Result};

const MAX_FILE_BYTES: u64 = 2 << 20;
const LEAST_QUEUE: ByteSize = ByteSize::mib(1);

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates.map(|candidate| (strsim::jaro_winkler(&word.to_lowercase(), candidate), candidate));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

fn read_text(path: &Path) -> Result<String> {
    let unusable = |cause: String| Fault::Usage(format!("cannot read {}: {cause}", path.display()));
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    if read.map_err(|error| unusable(error.to_string()))? as u64 > MAX_FILE_BYTES {
        return Err(unusable(format!("it is over {}", ByteSize(MAX_FILE_BYTES))));
    }
    Ok(text)
}

/// A key in one of a link's `[[table]]` entries, which are counted from 0.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    pub rule: usize,
    pub key: String,
}

impl Place {
    pub fn new(rule: usize, key: &str) -> Self {
        Self { rule, key: key.into() }
    }

    /// Where it is in a definition file, or else where its entry is.
    pub fn locate(&self, file: &Path, link: &str) -> String {
        let line = || {
            let text = read_text(file).ok()?;
            let root = toml::de::DeTable::parse(&text).ok()?;
            let entry =
                root.get_ref().get("link")?.get_ref().get(link)?.get_ref().get("table")?.get_ref().get(self.rule)?;
            let start = entry.get_ref().get(self.key.as_str()).unwrap_or(entry).span().start;
            Some(text.get(..start)?.matches('\n').count() + 1)
        };
        format!("{}{}", file.display(), line().map_or(String::new(), |line| format!(", line {line}")))
    }
}

impl Definitions {
    pub fn read(path: &Path) -> Result<Self> {
        let mut definitions =
            Self::parse(&read_text(path)?).map_err(|cause| Fault::Usage(format!("{}{cause}", path.display())))?;
        for (name, link) in &mut definitions.links {
            if let Some(file) = link.import_env.take().map(|file| path.with_file_name("").join(file)) {
                let wrong = |(line, cause)| Fault::Usage(format!("{}, line {line}: {cause}", file.display()));
                super::operands::apply(&read_text(&file)?, &mut link.import).map_err(wrong)?;
            }
            for (number, rule) in link.rules.iter().enumerate() {
                rule.check().map_err(|(key, cause)| {
                    Fault::Usage(format!("{}: {cause}", Place::new(number, key).locate(path, name)))
                })?;
            }
            link.import.check().map_err(|cause| Fault::Usage(format!("{}: link {name} {cause}", path.display())))?;
        }
        definitions.check_groups().map_err(|cause| Fault::Usage(format!("{}: {cause}", path.display())))?;
        Ok(definitions)
    }

    /// An error reads on from the file's name.
    fn parse(text: &str) -> Result<Self, String> {
        let definitions: Self = toml::from_str(text).map_err(|error| explain(text, &error))?;
        if definitions.links.is_empty() {
            return Err(" defines no link: add [link.NAME] with a source and a target".into());
        }
        for (name, link) in &definitions.links {
            if link.queue.limit < LEAST_QUEUE {
                return Err(format!(
                    ": link {name} has a queue limit under {LEAST_QUEUE}; give a unit, as in \"50GiB\""
                ));
            } else if link.source.is_files() && link.target.is_files() {
                return Err(format!(": link {name} has \"files\" on both sides; name the database at this site"));
            } else if link.source.is_files()
                && !(link.rules.is_empty() && link.tables.is_none() && link.exclude.is_empty())
            {
                return Err(format!(
                    ": link {name} takes its tables from queue files; choose and shape them where those are exported"
                ));
            } else if link.tables.as_ref().is_some_and(Vec::is_empty) {
                return Err(format!(": link {name} lists no tables; leave `tables` out to link them all"));
            } else if link.import_env.as_ref().is_some_and(|file| file.as_os_str().is_empty()) {
                return Err(format!(": link {name} has an empty `import_env`; name a file, or leave the key out"));
            }
        }
        Ok(definitions)
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("definitions always encode")
    }
}

/// Every setting of a link or a group as a line of its own, with its whole key.
pub fn settings(definition: &impl serde::Serialize) -> Vec<String> {
    fn lines(prefix: &str, table: toml::Table) -> Vec<String> {
        let entry = |(key, value): (String, toml::Value)| match value {
            toml::Value::Table(inner) => lines(&format!("{prefix}{key}."), inner),
            toml::Value::Array(all) if all.iter().any(toml::Value::is_table) => {
                all.iter().map(|one| format!("{prefix}{key} = {one}")).collect()
            }
            value => vec![format!("{prefix}{key} = {value}")],
        };
        table.into_iter().flat_map(entry).collect()
    }
    lines("", toml::Table::try_from(definition).expect("definitions always encode"))
}

fn explain(text: &str, error: &toml::de::Error) -> String {
    let mut message = quote::one_line(&error.message().replace("unknown field", "unknown key"));
    let mut quoted = error.message().split('`').skip(1).step_by(2);
    if let (true, Some(unknown)) = (message.starts_with("unknown "), quoted.next())
        && let Some(meant) = nearest(unknown, quoted)
    {
        message = format!("{}; did you mean `{meant}`?", message.split(", expected").next().unwrap_or_default());
    }
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return format!(": {message}") };
    let number = before.matches('\n').count() + 1;
    let line = text.lines().nth(number - 1).unwrap_or_default().trim();
    // Any connection string may hold a password, and so may a message that quotes one.
    let risky = |text: &str| text.contains("://") || text.contains('@') || text.to_lowercase().contains("pass");
    if risky(line) {
        let message =
            if message.contains('"') && risky(&message) { "this value does not belong here" } else { &message };
        let key: String = line.chars().take_while(|c| c.is_alphanumeric() || "_.[".contains(*c)).collect();
        return format!(", line {number}: {message}\n    {key} ...");
    }
    format!(", line {number}: {message}\n    {}", quote::one_line(&line.replace('\t', " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "[link.shop]\nsource = \"postgres://me:hunter2@a/x\"\ntarget = \"host=b\"\n";

    #[test]
    fn a_file_as_editors_save_it_reads_the_same() {
        let saved =
            format!("\u{feff}# shop\r\n\r\n{}\r\n\r\n", CLEAN.replace('\n', " # note\r\n\t").replace(" = ", "\t=\t"));
        assert_eq!(Definitions::parse(&saved).unwrap(), Definitions::parse(CLEAN).unwrap());
    }

    #[test]
    fn an_unknown_key_shows_its_line_and_the_nearest_key() {
        let error = Definitions::parse(&format!("{CLEAN}exlude = [\"t\"]\n")).unwrap_err();
        assert_eq!(error, ", line 4: unknown key `exlude`; did you mean `exclude`?\n    exlude = [\"t\"]");
        let error = Definitions::parse(&format!("{CLEAN}copy = \"Replace\"\n")).unwrap_err();
        assert!(error.contains("did you mean `replace`?"), "{error}");
    }

    #[test]
    fn an_empty_value_names_its_key() {
        for (line, key) in [("tables = []", "`tables`"), ("import_env = ''", "`import_env`")] {
            let error = Definitions::parse(&format!("{CLEAN}{line}\n")).unwrap_err();
            assert!(error.contains(key), "{error}");
        }
    }

    #[test]
    fn a_password_is_neither_printed_nor_stored() {
        let definitions = Definitions::parse(CLEAN).unwrap();
        let stored = String::from_utf8_lossy(&crate::codec::encode(&definitions)).into_owned();
        let errors = [CLEAN.replace("source", "sorce"), CLEAN.replace("/x\"", "/x"), CLEAN.replace("source", "tables")];
        let errors = errors.map(|text| Definitions::parse(&text).unwrap_err());
        for text in [definitions.to_toml(), format!("{definitions:?}"), stored].into_iter().chain(errors) {
            assert!(!text.contains("hunter2"), "{text}");
        }
    }

    #[test]
    fn what_is_printed_reads_back() {
        let text = CLEAN.replace(":hunter2", ":${SECRET}") + "tables = [\"a.*\"]\nqueue = { limit = \"1234567\" }\n";
        let definitions = Definitions::parse(&text).unwrap();
        assert_eq!(Definitions::parse(&definitions.to_toml()).unwrap(), definitions);
    }
}
