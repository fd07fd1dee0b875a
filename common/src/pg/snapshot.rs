//! Reading tables at a snapshot that another session has exported.

use super::{Sql, Wire, quote};
use crate::{Fault, Result};

pub fn begin_at(snapshot: &str) -> String {
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}", quote::literal(snapshot))
}

/// Exports the snapshot of the session's transaction, for as long as that lasts.
pub async fn export(session: &mut impl Sql) -> Result<String> {
    Ok(session.value("SELECT pg_export_snapshot()", &[]).await?.unwrap_or_default())
}

/// A table, a column or a schema that is gone calls for a new snapshot, and so does a snapshot that is.
pub fn outdated(fault: Fault) -> Fault {
    match fault.sqlstate() {
        Some("42P01" | "42703" | "3F000" | "42704" | "22023" | "55000") => Fault::Restart(fault.to_string()),
        _ => fault,
    }
}

/// Locks a table at the snapshot, and returns how a query names its own rows. One that has been rewritten since would
/// read as empty, and one that has been replaced would read as another.
pub async fn open(wire: &mut Wire, id: u32) -> Result<String> {
    let rewritten = || Fault::Restart("a table was rewritten or dropped after the snapshot".into());
    let name = format!(
        "SELECT json_build_array(format('%s.%I', relnamespace::regnamespace, relname), relkind = 'p')::text FROM pg_class WHERE oid = {id}"
    );
    let (name, partitioned) = wire.json::<Option<(String, bool)>>(&name, &[]).await?.ok_or_else(rewritten)?;
    let table = if partitioned { name.clone() } else { format!("ONLY {name}") };
    let unchanged = format!(
        "LOCK TABLE {table} IN ACCESS SHARE MODE;
         SELECT 'unchanged' WHERE to_regclass({}) = {id}::oid AND NOT EXISTS (
             SELECT FROM pg_class WHERE oid = ANY (ARRAY(SELECT {id}::oid UNION SELECT relid FROM pg_partition_tree({id}) WHERE {partitioned}))
             AND relkind = 'r' AND relfilenode IS DISTINCT FROM pg_relation_filenode(oid))",
        quote::literal(&name)
    );
    wire.value(&unchanged, &[]).await.map_err(outdated)?.map(|_| table).ok_or_else(rewritten)
}
