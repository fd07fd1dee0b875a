//! Conflicts: describing the change that the target refused, and settling it where an operator has said how.
//!
//! A batch that may need this is replayed in windows, each behind a savepoint. When a statement fails, its window is
//! rolled back and sent again up to it, the change is settled, and the rest goes on. Windows shrink as conflicts
//! crowd together, so the work stays in proportion to the batch. What is settled is recorded in the same transaction.

use syncline_common::change::{Change, Row, Value};
use syncline_common::conflict::{ChangeId, Conflict, Keep};
use syncline_common::definition::import::{Import, OnConflict, SqlState};
use syncline_common::pg::{Sql, Wire, quote, to_json};
use syncline_common::{Fault, Result};

use super::mapping::{Finder, Mapping};
use super::plan::{Found, What};
use super::script::{self, Cause, Failure, Origin, Script};
use super::write::Writer;
use super::{render, sql};

const WIDEST_WINDOW: usize = 512;
const RECORD: &str = "INSERT INTO syncline.conflicts
    (link, position, number, operation, table_name, key, sqlstate, cause, source_row, target_rows, kept)
    SELECT $1, (c -> 'change' ->> 'commit')::pg_lsn, (c -> 'change' ->> 'number')::int8, c ->> 'operation', c ->> 'table', c ->> 'key',
      c ->> 'sqlstate', c ->> 'cause', (c ->> 'source_row')::json, (c ->> 'target_rows')::json, $3
    FROM (SELECT $2::json) AS given (c)";

/// What is done about a conflict without anybody being asked.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    on_conflict: OnConflict,
    skipped: Vec<SqlState>,
    settlements: Vec<(ChangeId, Keep)>,
}

impl Policy {
    pub fn new(import: &Import, settlements: &[(ChangeId, Keep)]) -> Self {
        Self {
            on_conflict: import.on_conflict,
            skipped: import.skip_sqlstates.clone(),
            settlements: settlements.into(),
        }
    }

    pub fn skip(&mut self, change: ChangeId) {
        self.settlements.push((change, Keep::Target));
    }

    pub fn settles_any(&self) -> bool {
        self.on_conflict != OnConflict::Stop || !self.skipped.is_empty() || !self.settlements.is_empty()
    }

    fn decide(&self, conflict: &Conflict) -> Option<Keep> {
        let by_hand = self.settlements.iter().find(|(change, _)| *change == conflict.change).map(|(_, keep)| *keep);
        let skipped = self.skipped.iter().any(|state| state.0 == conflict.sqlstate).then_some(Keep::Target);
        let by_rule = match self.on_conflict {
            OnConflict::SourceWins if conflict.is_about_a_row() => Some(Keep::Source),
            OnConflict::TargetWins if conflict.is_about_a_row() => Some(Keep::Target),
            _ => None,
        };
        by_hand.or(skipped).or(by_rule).filter(|keep| *keep == Keep::Target || conflict.is_about_a_row())
    }
}

/// The row that a change is about, and what it should become.
fn rows(change: Change<'_>) -> (Row<'_>, Option<Row<'_>>) {
    match change {
        Change::Insert { new } => (new, Some(new)),
        Change::Update { old, new } => (old.unwrap_or(new), Some(new)),
        Change::Delete { old } => (old, None),
    }
}

/// Asks about the rows that stand in a change's way. Of no use, and so None, if the target cannot read its values.
async fn ask(
    wire: &mut Wire,
    mapping: &Mapping,
    change: Change<'_>,
    question: sql::Question,
) -> Result<Option<String>> {
    let ((own, new), mut old_values, mut new_values) = (rows(change), Vec::new(), Vec::new());
    own.split(mapping.width(), &mut old_values)?;
    new.map_or(Ok(()), |new| new.split(mapping.width(), &mut new_values))?;
    let sent: Vec<usize> = (0..new_values.len()).filter(|at| new_values[*at].bytes().is_some()).collect();
    let nulls: Vec<usize> = mapping.key.iter().copied().filter(|at| old_values[*at] == Value::Null).collect();
    // An insert into a table with no key has no row of its own there.
    let has_own = matches!(mapping.finder, Finder::Key(_)) || !matches!(change, Change::Insert { .. });
    let values: Vec<_> = sent
        .iter()
        .map(|at| new_values[*at])
        .chain(mapping.key.iter().map(|at| old_values[*at]))
        .map(Value::bytes)
        .collect();
    script::ask(wire, &sql::about(mapping, &sent, has_own.then_some(&nulls), question), &values).await
}

/// Describes a change whose statement failed. The session must be inside a transaction that has not.
pub async fn describe(wire: &mut Wire, found: &Found<'_>, cause: Cause) -> Result<Conflict> {
    let (sqlstate, cause) = match cause {
        Cause::WrongCount(Some(2..)) => ("21000".into(), "the target has more than one such row".into()),
        Cause::WrongCount(_) => (SqlState::MISSING_ROW.into(), "the target has no such row".into()),
        Cause::Fault(Fault::Database { code, message, .. }) => (code, message),
        Cause::Fault(fault) => return Err(fault),
    };
    let (operation, table) = (
        "truncate".into(),
        quote::join(found.tables().iter().filter_map(|one| Some(&one.mapping.as_ref().ok()?.shape.name)), ", "),
    );
    let mut conflict = Conflict {
        change: found.id,
        operation,
        table,
        key: None,
        sqlstate,
        cause,
        source_row: None,
        target_rows: None,
    };
    let Some((mapping, change)) = found.change() else {
        return match found.what {
            What::Truncate(_) => Ok(conflict),
            _ => Err(Fault::Database {
                side: syncline_common::Side::Target,
                code: conflict.sqlstate,
                message: conflict.cause,
            }),
        };
    };
    let (own, new) = rows(change);
    conflict.operation = change.word().into();
    let mut values = Vec::new();
    own.split(mapping.width(), &mut values)?;
    let key: Vec<_> = mapping.key.iter().map(|at| values[*at].bytes()).collect();
    let names = quote::join(mapping.key.iter().take(20).map(|at| quote::shown(&mapping.shape.columns[*at].name)), ",");
    // A value that the target cannot even read may be the very cause, so each of these may fail.
    let shown = guarded(wire, async |wire| script::ask(wire, &sql::show_key(mapping), &key).await).await?;
    conflict.key = Some(format!("({names})={}", quote::one_line(&shown.flatten().unwrap_or("(?)".into()))));
    conflict.source_row =
        guarded(wire, async |wire| render::row(Some(wire), &mapping.shape, new.unwrap_or(own), new.is_none()).await)
            .await?;
    conflict.target_rows =
        guarded(wire, async |wire| ask(wire, mapping, change, sql::Question::Show).await).await?.flatten();
    Ok(conflict)
}

/// Runs statements behind a savepoint. None means that the server refused them.
async fn guarded<T>(wire: &mut Wire, work: impl AsyncFnOnce(&mut Wire) -> Result<T>) -> Result<Option<T>> {
    wire.run("SAVEPOINT guarded").await?;
    match work(wire).await {
        Ok(value) => wire.run("RELEASE guarded").await.map(|()| Some(value)),
        Err(fault) if fault.sqlstate().is_some() && !fault.passes() => {
            wire.run("ROLLBACK TO guarded; RELEASE guarded").await.map(|()| None)
        }
        Err(fault) => Err(fault),
    }
}

/// Makes the target's rows what the source's change says. Returns why not, if that cannot be done.
async fn impose(wire: &mut Wire, mapping: &Mapping, change: Change<'_>) -> Result<Option<String>> {
    let (own, Some(new)) = rows(change) else { return Ok(None) };
    let mut values = Vec::new();
    new.split(mapping.width(), &mut values)?;
    let replacement = match ask(wire, mapping, change, sql::Question::Clear).await?.as_deref() {
        Some("t") => Change::Update { old: Some(own), new },
        _ if values.contains(&Value::Unchanged) => {
            return Ok(Some("the source did not send the row's unchanged large values".into()));
        }
        _ => Change::Insert { new },
    };
    let mut script = Script::unprepared();
    Writer::default().change(&mut script, mapping, replacement, Origin::Link)?;
    match script.run(wire).await.err().map(|failure| failure.cause) {
        None => Ok(None),
        Some(Cause::Fault(fault)) if fault.passes() => Err(fault),
        Some(Cause::Fault(Fault::Database { message, .. })) => Ok(Some(message)),
        Some(Cause::Fault(fault)) => Err(fault),
        Some(Cause::WrongCount(_)) => Ok(Some("the row could not be written".into())),
    }
}

pub enum Unsettled {
    /// What failed is no change of the source's.
    Other(Failure),
    Conflict(Box<Conflict>),
}

/// Runs a script of replayed changes inside an open transaction. Returns how many it settled.
pub async fn run(
    wire: &mut Wire,
    script: &mut Script,
    link: &str,
    found: &[Found<'_>],
    policy: &Policy,
) -> Result<Result<u64, Unsettled>> {
    let (mut next, mut width, mut settled) = (0, WIDEST_WINDOW, 0);
    while next < script.len() {
        let end = script.len().min(next + width);
        wire.run("SAVEPOINT attempt").await?;
        let Err((at, failure)) = script.run_part(wire, next..end).await else {
            wire.run("RELEASE attempt").await?;
            (next, width) = (end, WIDEST_WINDOW.min(2 * width));
            continue;
        };
        let Some(change) = failure.record().and_then(|number| found.get(number)) else {
            return Ok(Err(Unsettled::Other(failure)));
        };
        wire.run("ROLLBACK TO attempt; RELEASE attempt").await?;
        if let Err((_, failure)) = script.run_part(wire, next..at).await {
            return Ok(Err(Unsettled::Other(failure)));
        }
        let mut conflict = describe(wire, change, failure.cause).await?;
        let keep = policy.decide(&conflict);
        let obstacle = match (keep, change.change()) {
            (Some(Keep::Source), Some((mapping, change))) => impose(wire, mapping, change).await?,
            _ => None,
        };
        conflict.cause.extend(obstacle.iter().map(|why| format!("; the source's side cannot be kept, since {why}")));
        let Some(keep) = keep.filter(|_| obstacle.is_none()) else {
            return Ok(Err(Unsettled::Conflict(conflict.into())));
        };
        tracing::debug!(?keep, "settled {conflict}");
        let mut record = Script::unprepared();
        record.pinned(|record| {
            record.once(RECORD, &[link, &to_json(&conflict), to_json(&keep).trim_matches('"')], Origin::Link.any())
        });
        if let Err(failure) = record.run(wire).await {
            return Ok(Err(Unsettled::Other(failure)));
        }
        (next, width, settled) = (at + 1, (at - next).max(1), settled + 1);
    }
    script.clear();
    Ok(Ok(settled))
}
