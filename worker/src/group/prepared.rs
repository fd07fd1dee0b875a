//! The transactions that a group prepares on its targets.

use syncline_common::fault::Unmet;
use syncline_common::pg::{Sql, quote};
use syncline_common::round::Ledger;
use syncline_common::{Fault, Result, Side};

/// `group` and `link` are ids. The link tells apart the sites that share a server.
pub fn id(group: &str, round: u64, link: &str) -> String {
    format!("syncline {group} {round} {link}")
}

/// Commits or rolls back what the group has left prepared in this database.
pub async fn resolve(session: &mut impl Sql, group: &str, ledger: Ledger) -> Result<()> {
    let sql = "SELECT to_json(ARRAY(SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)))::text";
    for id in session.json::<Vec<String>>(sql, &[&format!("syncline {group} ")]).await? {
        let Some(commits) = id.split(' ').nth(2).and_then(|round| ledger.verdict(round.parse().ok()?)) else {
            continue;
        };
        let verb = if commits { "COMMIT" } else { "ROLLBACK" };
        tracing::info!(id, "settling an interrupted round by {verb} PREPARED");
        session.run(&format!("{verb} PREPARED {}", quote::literal(&id))).await.map_err(|fault| {
            match fault.sqlstate() {
                Some("42704" | "55000") => Fault::Restart("another session is settling the same round".into()),
                _ => fault,
            }
        })?;
    }
    Ok(())
}

/// Turns away a manager that has been deposed, and those before this one from now on. Without this, a round that was
/// aborted long ago could still be prepared, after the group has been found to hold nothing.
pub async fn fence(session: &mut impl Sql, link: &str, group: &str, ledger: Ledger) -> Result<()> {
    let (link, group, round) = (quote::literal(link), quote::literal(group), ledger.open);
    let sql = format!(
        "UPDATE syncline.target_links SET (manager_group, manager_round) = ({group}, {round})
         WHERE link = {link} AND (manager_group = {group} AND manager_round > {round}) IS NOT TRUE
         RETURNING set_config('synchronous_commit', 'local', true)"
    );
    session.value(&sql, &[]).await?.map(drop).ok_or_else(|| Fault::Restart(format!("round {round} is over")))
}

/// What a target needs if its group has `sites` target databases on this server, and more than one in all.
pub async fn check_two_phase(session: &mut impl Sql, sites: usize) -> Result<Option<Unmet>> {
    let most: usize = session.json("SELECT current_setting('max_prepared_transactions')", &[]).await?;
    let problem =
        format!("max_prepared_transactions is {most}, and a group with several target databases needs one for each");
    let sql = format!("ALTER SYSTEM SET max_prepared_transactions = {};", sites + 10);
    Ok((most < sites).then(|| Unmet::with_sql(Side::Target, problem, sql).then("Then restart the server.")))
}
