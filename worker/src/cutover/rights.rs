//! Giving the objects that the link's role owns on the target their source's owners and privileges.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::fault::Unmet;
use syncline_common::pg::ownership::Owned;
use syncline_common::pg::{Client, Sql, catalog, quote};
use syncline_common::{Fault, Result, Side};

const ROLES: &str = "SELECT json_object_agg(rolname, pg_has_role(oid, 'USAGE'))::text FROM pg_roles";
const SHOWN: usize = 20;

/// Roles that the source's objects name, and that the target lacks or the link cannot act as. These stop nothing.
pub async fn check_roles(client: &mut Client, source: &[Owned]) -> Result<Vec<Unmet>> {
    let roles: BTreeMap<String, bool> = client.json(ROLES, &[]).await?;
    let named: BTreeSet<&String> =
        source.iter().flat_map(|object| object.roles.iter().chain([&object.owner])).collect();
    let missing =
        quote::join(named.into_iter().filter(|role| !roles.contains_key(*role)).map(|role| quote::shown(role)), ", ");
    let missing = (!missing.is_empty()).then(|| {
        let problem = format!("a cutover can give no rights to roles that are missing: {missing}");
        Unmet::with_advice(Side::Target, problem, "`pg_dumpall --roles-only` on the source writes them.")
    });
    let owners = source.iter().filter(|object| object.relation.is_some()).map(|object| &object.owner);
    let (own, foreign) = (
        catalog::facts(client).await?.role,
        owners.filter(|role| roles.get(*role) == Some(&false)).collect::<BTreeSet<_>>(),
    );
    let foreign = foreign.into_iter().map(|role| {
        let (role, own) = (quote::name(role), quote::name(&own));
        Unmet::with_sql(
            Side::Target,
            format!("role {own} needs the rights of {role} to hand it its tables at a cutover"),
            format!("GRANT {role} TO {own};"),
        )
    });
    Ok(missing.into_iter().chain(foreign).collect())
}

/// Returns what could not be done, once for each cause.
pub async fn carry(client: &mut Client, source: &[Owned], own: &[Owned]) -> Result<Vec<String>> {
    let (role, roles) = (catalog::facts(client).await?.role, client.json::<BTreeMap<String, bool>>(ROLES, &[]).await?);
    let ours: BTreeSet<_> =
        own.iter().filter(|object| object.owner == role).map(|object| (&object.word, &object.identity)).collect();
    let mut failures = BTreeMap::<String, (&Owned, usize)>::new();
    for object in source.iter().filter(|object| ours.contains(&(&object.word, &object.identity))) {
        // Import must still be able to write to it afterwards.
        let hands_over = object.owner != role && roles.get(&object.owner) == Some(&true);
        let handing = hands_over
            .then(|| format!("ALTER {} {} OWNER TO {}", object.word, object.identity, quote::name(&object.owner)));
        for statement in object.grants.iter().chain(&handing) {
            loop {
                match client
                    .run(&format!("SET LOCAL synchronous_commit = off; SET LOCAL lock_timeout = '500ms'; {statement}"))
                    .await
                {
                    Err(fault @ Fault::Database { .. }) if matches!(fault.sqlstate(), Some("55P03" | "40P01")) => {
                        continue;
                    }
                    // A missing role has been warned of.
                    Err(Fault::Database { code, .. }) if code == "42704" => {}
                    Err(Fault::Database { message, .. }) => failures.entry(message).or_insert((object, 0)).1 += 1,
                    outcome => outcome?,
                }
                break;
            }
        }
    }
    let note = |(message, (first, count)): (String, (&Owned, usize))| {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        quote::one_line(&format!("the owner or a privilege of {}{more} was not carried: {message}", first.identity))
    };
    Ok(failures.into_iter().take(SHOWN).map(note).collect())
}
