//! What a cutover must carry besides the rows, and what it leaves behind.

use std::collections::BTreeSet;

use syncline_common::Result;
use syncline_common::host::Context;
use syncline_common::pg::{Client, Sql, ownership};
use syncline_common::supply::cutover::Survey;

use super::fence;
use super::inventory::{Inventory, some_names};

const LEFT_BEHIND: &str = "SELECT to_json(array_remove(ARRAY[
    (SELECT 'large objects are not replicated' FROM pg_largeobject_metadata LIMIT 1),
    (SELECT format('subscription %I writes to the source, and the fence does not stop it: disable it first', subname)
        FROM pg_subscription WHERE subenabled AND subdbid = d.oid LIMIT 1),
    (SELECT 'settings made by ALTER DATABASE or ALTER ROLE are not carried' FROM pg_db_role_setting WHERE setdatabase = d.oid LIMIT 1),
    (SELECT 'default privileges are not carried' FROM pg_default_acl LIMIT 1)
], NULL))::text FROM pg_database d WHERE datname = current_database()";

pub async fn take(client: &mut Client, context: &Context) -> Result<Survey> {
    let link = context.assignment();
    let inventory = Inventory::take(client, &link.definition, &link.id).await?;
    let mut warnings = inventory.left_out(|relation| relation.kind != 'm');
    let unlinked: Vec<_> =
        inventory.relations.iter().filter(|one| one.kind == 'r' && !one.covered && !one.of_extension).collect();
    warnings.extend(
        (!unlinked.is_empty())
            .then(|| format!("tables outside the link are neither moved nor fenced: {}", some_names(&unlinked))),
    );
    warnings.extend(client.json::<Vec<String>>(LEFT_BEHIND, &[]).await?);

    let schemas: BTreeSet<_> =
        inventory.relations.iter().filter(|one| one.covered).map(|one| &one.name.schema).collect();
    let mut objects = ownership::objects(client).await?;
    objects.retain(|object| match object.relation {
        Some((id, _)) => inventory.get(id).is_some_and(|relation| relation.covered),
        None => link.definition.tables.is_none() || schemas.contains(&object.name.schema),
    });
    Ok(Survey {
        sealed: fence::sealed(client, &context.lease()).await?,
        warnings,
        objects,
        sequences: inventory.sequences(),
    })
}
