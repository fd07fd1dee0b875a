//! Giving the objects that the link's role owns on the target their source's owners and privileges.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::fault::Unmet;
use syncline_common::pg::ownership::{self, Grant, Owned};
use syncline_common::pg::{Client, Sql, catalog, quote, to_json};
use syncline_common::{Fault, Result, Side};

const ROLES: &str = "SELECT json_object_agg(rolname, pg_has_role(oid, 'USAGE'))::text FROM pg_roles";
const SHOWN: usize = 20;
const LOCK_ATTEMPTS: usize = 10;

fn grantees(object: &Owned) -> impl Iterator<Item = &String> {
    object.grants.iter().filter_map(|grant| grant.role.as_ref())
}

/// Roles that the source's objects name, and that the target lacks or the link cannot act as. These stop nothing.
pub async fn check_roles(client: &mut Client, source: &[Owned]) -> Result<Vec<Unmet>> {
    let roles: BTreeMap<String, bool> = client.json(ROLES, &[]).await?;
    let named: BTreeSet<&String> = source.iter().flat_map(|object| grantees(object).chain([&object.owner])).collect();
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

/// Statements that give `own` the owner and the privileges of `source`, as far as the target has their roles.
fn statements(source: &Owned, own: &Owned, roles: &BTreeMap<String, bool>, major: u32) -> String {
    let object = format!("{} {}", source.word, source.identity);
    // Import must still be able to write to it afterwards.
    let hands_over = source.owner != own.owner && roles.get(&source.owner) == Some(&true);
    let grant = |Grant { role, privileges, grantable }: &Grant| {
        let is_known =
            role.as_ref().is_none_or(|role| roles.contains_key(role)) && (major >= 17 || privileges != "MAINTAIN");
        let (role, option) =
            (role.as_deref().map_or("PUBLIC".into(), quote::name), if *grantable { " WITH GRANT OPTION" } else { "" });
        is_known.then(|| format!("GRANT {privileges} ON {object} TO {role}{option};"))
    };
    let others = grantees(own).filter(|role| **role != own.owner).map(|role| quote::name(role));
    format!(
        "REVOKE ALL ON {object} FROM {} CASCADE; {} {}",
        quote::join(others.chain(["PUBLIC".into()]), ", "),
        source.grants.iter().filter_map(grant).collect::<String>(),
        if hands_over { format!("ALTER {object} OWNER TO {};", quote::name(&source.owner)) } else { String::new() }
    )
}

/// Returns what could not be done, once for each cause. The objects are recorded first, so that a later attempt brings
/// them up to date although they are no longer the role's.
pub async fn carry(client: &mut Client, link: &str, source: &[Owned]) -> Result<Vec<String>> {
    let (facts, roles) = (catalog::facts(client).await?, client.json::<BTreeMap<String, bool>>(ROLES, &[]).await?);
    let (own, key) =
        (ownership::objects(client).await?, |object: &Owned| format!("{} {}", object.word, object.identity));
    let earlier: BTreeSet<String> =
        client.json("SELECT handed_over::text FROM syncline.target_links WHERE link = $1", &[link]).await?;
    let mut ours: BTreeMap<String, &Owned> = own.iter().map(|object| (key(object), object)).collect();
    ours.retain(|key, object| object.owner == facts.role || earlier.contains(key));
    let record = "UPDATE syncline.target_links SET handed_over = $2::json WHERE link = $1";
    client.value(record, &[link, &to_json(&ours.keys().collect::<Vec<_>>())]).await?;

    let mut failures = BTreeMap::<String, (&Owned, usize)>::new();
    for object in source {
        let differs = |own: &&&Owned| (&own.owner, &own.grants) != (&object.owner, &object.grants);
        let Some(own) = ours.get(&key(object)).filter(differs) else { continue };
        // Outlasting `deadlock_timeout` makes autovacuum give way.
        let sql = format!(
            "SET LOCAL synchronous_commit = off; SET LOCAL lock_timeout = '3s'; {}",
            statements(object, own, &roles, facts.major)
        );
        for attempt in 1.. {
            match client.run(&sql).await {
                Err(fault) if matches!(fault.sqlstate(), Some("55P03" | "40P01")) && attempt < LOCK_ATTEMPTS => {
                    continue;
                }
                Err(fault) if matches!(fault.sqlstate(), Some("55P03" | "40P01")) => {
                    let locked = quote::one_line(&object.identity);
                    return Err(Fault::Refused(format!(
                        "a transaction on the target keeps {locked} from changing its owner: end it, and try again"
                    )));
                }
                Err(Fault::Database { message, .. }) => failures.entry(message).or_insert((object, 0)).1 += 1,
                outcome => outcome?,
            }
            break;
        }
    }
    let note = |(message, (first, count)): (String, (&Owned, usize))| {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        quote::one_line(&format!("the owner or a privilege of {}{more} was not carried: {message}", first.identity))
    };
    Ok(failures.into_iter().take(SHOWN).map(note).collect())
}
