//! libpq's files: the password file and the service file.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::conninfo::Conninfo;

fn read(path: &Path) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim_start_matches('\u{feff}').into())
}

/// The password for a host, port, database and user.
pub fn password(path: &Path, wanted: [&str; 4]) -> Result<Option<String>, String> {
    let found = read(path).and_then(|text| find_password(&text, wanted));
    if found.is_some() && path.metadata().is_ok_and(|about| about.permissions().mode() & 0o077 != 0) {
        return Err(format!("{} is passed over because others can read it: chmod 600 it", path.display()));
    }
    Ok(found)
}

fn find_password(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut characters) = (vec![String::new()], line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.push(characters.next().unwrap_or('\\')),
                other => fields.last_mut()?.push(other),
            }
        }
        let matches = wanted.iter().zip(&fields).all(|(wanted, field)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

/// The settings of a service, if the file defines it.
pub fn service(path: &Path, name: &str) -> Result<Option<Conninfo>, String> {
    let text = read(path).unwrap_or_default();
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    if !lines.any(|line| line == format!("[{name}]")) {
        return Ok(None);
    }
    let mut info = Conninfo::default();
    for line in lines.take_while(|line| !line.starts_with('[')) {
        let outcome = line.split_once('=').ok_or("a line has no =".to_string());
        outcome
            .and_then(|(key, value)| info.set(key.trim(), value.trim().into()))
            .map_err(|cause| format!("in service {name} of {}, {cause}", path.display()))?;
    }
    Ok(Some(info))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let text = "# db:*:*:*:no\r\n\r\ndb:1:*:me:a\\:b\\\\\r\n\\:\\:1:*:*:*:six\nshort:*\n*:*:*:me:any\n";
        assert_eq!(find_password(text, ["db", "1", "x", "me"]).unwrap(), "a:b\\");
        assert_eq!(find_password(text, ["::1", "1", "x", "you"]).unwrap(), "six");
        assert_eq!(find_password(text, ["short", "2", "x", "me"]).unwrap(), "any");
        assert_eq!(find_password(text, ["db", "1", "x", "you"]), None);
    }
}
