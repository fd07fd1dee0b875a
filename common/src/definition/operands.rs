//! Datareplicator's `set operand=value` text, translated into the same settings as TOML gives.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use super::import::{Action, Code, Import, Method, OnGap, SqlState, Start};
use crate::pg::quote;

const EVENTS: [(&str, Action); 7] = [
    ("eventtrn", Action::SwitchTransaction),
    ("eventtbl", Action::SwitchTable),
    ("eventretrn", Action::ResumeTransaction),
    ("eventretbl", Action::ResumeTable),
    ("eventspd", Action::Pause),
    ("eventcntreset", Action::ResetCounters),
    ("eventsync", Action::Sync),
];
/// In the order in which they are applied: a later one may refine an earlier.
const OTHERS: [&str; 17] = [
    "startmode",
    "breaktime",
    "breakmode",
    "cmtintvl",
    "trncmtintvl",
    "tblcmtintvl",
    "reflect_trn_max_sqlnum",
    "commit_wait_time",
    "discintvl",
    "ref_wait_interval",
    "sendintvl",
    "sendintvl_scale",
    "extract_init",
    "prg_eventno",
    "skip_sqlcode",
    "commitment_method",
    "ujcodekind",
];

/// A line's number, and what is wrong there.
type Wrong = (usize, String);

fn known() -> impl Iterator<Item = &'static str> {
    OTHERS.into_iter().chain(EVENTS.map(|(name, _)| name))
}

/// Lays the operands in `text` over `import`.
pub fn apply(text: &str, import: &mut Import) -> Result<(), Wrong> {
    let given = read(text)?;
    for (name, (line, value)) in known().filter_map(|name| Some((name, given.get(name)?))) {
        set(import, name, value).map_err(|cause| (*line, format!("{name}={}: {cause}", quote::one_line(value))))?;
    }
    Ok(())
}

/// Each operand's line and value, in lower case.
fn read(text: &str) -> Result<BTreeMap<&'static str, (usize, String)>, Wrong> {
    let (mut words, mut comment) = (Vec::<(usize, String)>::new(), None);
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'))) {
        let spaced = ["=", ",", "#", "/*", "*/"]
            .iter()
            .fold(line.to_lowercase(), |line, mark| line.replace(mark, &format!(" {mark} ")));
        for word in spaced.split_whitespace() {
            match (word, comment) {
                ("*/", Some(_)) => comment = None,
                (_, Some(_)) => {}
                ("/*", None) => comment = Some(number),
                ("#", None) => break,
                _ => words.push((number, word.into())),
            }
        }
    }
    if let Some(line) = comment {
        return Err((line, "a comment has no closing */".into()));
    }
    let mut given = BTreeMap::new();
    for statement in words.chunk_by(|_, next| next.1 != "set") {
        let (line, words) = (statement[0].0, statement.iter().map(|(_, word)| word.as_str()).collect::<Vec<_>>());
        let ["set", name, "=", value @ ..] = &words[..] else {
            return Err((line, "write each as `set operand=value`".into()));
        };
        let Some(name) = known().find(|known| known == name) else {
            let hint =
                super::nearest(name, known()).map_or(String::new(), |meant| format!("; did you mean `{meant}`?"));
            return Err((line, format!("unknown operand `{}`{hint}", quote::one_line(name))));
        };
        if let Some(stray) = statement[3..].windows(2).find(|pair| pair[0].1 != "," && pair[1].1 != ",") {
            return Err((
                stray[1].0,
                format!("`{}` follows the value of {name}: is `set` missing?", quote::one_line(&stray[1].1)),
            ));
        } else if let Some((earlier, _)) = given.insert(name, (line, value.concat())) {
            return Err((line, format!("{name} is already set on line {earlier}")));
        }
    }
    Ok(given)
}

fn set(import: &mut Import, name: &str, value: &str) -> Result<(), String> {
    let count = || value.parse::<u32>().map(u64::from).map_err(|_| "it must be a whole number".to_string());
    let seconds = || count().map(|seconds| (seconds > 0).then(|| Duration::from_secs(seconds)));
    let one_of = |words: &str| Err(format!("it must be {words}"));
    match (name, value) {
        ("startmode", "trn") => (import.start, import.method) = (Start::Now, Method::Transaction),
        ("startmode", "tbl") => (import.start, import.method) = (Start::Now, Method::Table),
        ("startmode", "spd") => import.start = Start::Paused,
        ("startmode", _) => return one_of("trn, tbl or spd"),
        ("breaktime" | "breakmode", _) if import.start != Start::Paused => return Err("it needs startmode=spd".into()),
        ("breaktime", _) => {
            let time = value
                .split_once(':')
                .and_then(|(hours, minutes)| hours.parse::<u8>().ok().zip(minutes.parse::<u8>().ok()));
            let (hours, minutes) = time.filter(|(_, minutes)| *minutes < 60).ok_or("write it as hh:mm")?;
            import.start_after = Some(Duration::from_secs(60 * (60 * u64::from(hours) + u64::from(minutes))));
        }
        ("breakmode", "trn") => import.method = Method::Transaction,
        ("breakmode", "tbl") => import.method = Method::Table,
        ("breakmode", _) => return one_of("trn or tbl"),
        ("cmtintvl" | "trncmtintvl" | "tblcmtintvl", _) => {
            let cap = Some(NonZeroU64::new(count()?).ok_or("it must be at least 1")?);
            if name != "tblcmtintvl" {
                import.max_transactions = cap;
            }
            if name != "trncmtintvl" {
                import.max_transactions_by_table = cap;
            }
        }
        ("reflect_trn_max_sqlnum", _) => import.max_changes = NonZeroU64::new(count()?),
        ("commit_wait_time", _) => import.max_commit_wait = seconds()?,
        ("discintvl", _) => import.disconnect_after = seconds()?,
        // Import is woken by every change of state, so it keeps within any interval.
        ("ref_wait_interval", _) => drop(count()?),
        ("sendintvl", _) => import.send_interval = seconds()?,
        ("sendintvl_scale", "second") => {}
        ("sendintvl_scale", "minute") => import.send_interval = import.send_interval.map(|interval| interval * 60),
        ("sendintvl_scale", _) => return one_of("second or minute"),
        ("prg_eventno", "0") => import.on_unsafe_truncate = None,
        ("prg_eventno", _) => import.on_unsafe_truncate = Some(value.parse::<Code>()?.0),
        ("extract_init", "check") => import.on_gap = OnGap::Stop,
        ("extract_init", "nocheck") => import.on_gap = OnGap::Skip,
        ("extract_init", _) => return one_of("check or nocheck"),
        ("commitment_method", "fxa_sqle") | ("ujcodekind", "rcv") => {}
        ("commitment_method", "fxa_none") | ("ujcodekind", "sam") => {
            import.unfit_operand = Some(format!("{name}={value}"))
        }
        ("commitment_method", _) => return one_of("fxa_sqle, or outside a synchronous group fxa_none (KFRB00847-E)"),
        ("ujcodekind", _) => return one_of("rcv, or outside a synchronous group sam (KFRB00847-E)"),
        ("skip_sqlcode", _) => {
            let state = |code: &str| match code {
                "-803" => SqlState::DUPLICATE_KEY.to_string().try_into(),
                "100" => SqlState::MISSING_ROW.to_string().try_into(),
                _ => code.to_string().try_into(),
            };
            import.skip_sqlstates = value.split(',').map(state).collect::<Result<_, _>>()?;
        }
        _ => {
            let action = EVENTS
                .iter()
                .find(|(event, _)| *event == name)
                .map(|(_, action)| *action)
                .expect("the operand is known");
            if import.on_event.insert(value.parse()?, action).is_some_and(|other| other != action) {
                return Err("that code already has another meaning".into());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Import, Wrong> {
        let mut import = Import::default();
        apply(text, &mut import).map(|()| import)
    }

    #[test]
    fn operands_mean_what_toml_would_say() {
        for (operands, toml) in [
            ("set startmode=trn", ""),
            (
                "set startmode=spd set breaktime=01:30 set breakmode=tbl",
                "start = 'paused'\nstart_after = '90m'\nmethod = 'table'",
            ),
            ("set startmode=spd set eventretrn=1", "start = 'paused'\non_event = { 1 = 'resume-transaction' }"),
            ("set prg_eventno=9", "on_unsafe_truncate = 9"),
            ("set eventtbl=2", "on_event = { 2 = 'switch-table' }"),
            ("set tblcmtintvl=7 set cmtintvl=5", "max_transactions = 5\nmax_transactions_by_table = 7"),
            ("set skip_sqlcode=-803, 100 ,22p02", "skip_sqlstates = ['23505', '02000', '22P02']"),
            ("set sendintvl_scale=minute set sendintvl=2 set discintvl=0", "send_interval = '2m'"),
        ] {
            assert_eq!(parse(operands), Ok(toml::from_str(toml).unwrap()), "{operands}");
        }
    }

    #[test]
    fn a_file_as_editors_save_it_reads_the_same() {
        let saved =
            "\u{feff}# set a=b\r\n\r\nSET\tStartMode = SPD# why\r\n/* set\r\n startmode=tbl */ set eventspd=5\r\n\r\n";
        for text in [saved, &saved.replace('\n', "")] {
            assert_eq!(parse(text).unwrap(), parse("set startmode=spd set eventspd=5").unwrap());
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (text, line, part) in [
            ("\nset strtmode=trn", 2, "did you mean `startmode`?"),
            ("set startmode=fast", 1, "must be trn, tbl or spd"),
            ("set eventspd=256", 1, "from 1 to 255"),
            ("set eventspd=", 1, "from 1 to 255"),
            ("set eventtrn=1\nset eventspd=1", 2, "another meaning"),
            ("set cmtintvl=1\n\nset cmtintvl=2", 3, "already set on line 1"),
            ("set cmtintvl=1\neventspd=2", 2, "is `set` missing?"),
            ("startmode=spd", 1, "`set operand=value`"),
            ("set startmode=spd set breaktime=90", 1, "hh:mm"),
            ("set breaktime=01:30", 1, "needs startmode=spd"),
            ("\n/* open", 2, "no closing"),
        ] {
            let (found, message) = parse(text).unwrap_err();
            assert!(found == line && message.contains(part), "{text}: line {found}: {message}");
        }
    }
}
