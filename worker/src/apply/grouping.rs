//! Method `table`: which import group takes which change. No I/O.
//!
//! Groups apply their shares in the source's order, but apart from each other. That is safe as long as no two touch
//! the same row or compete for the same unique value. So a table is split only by the one unique key that it has,
//! and tables that foreign keys or triggers tie together stay in one group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use syncline_common::change::{Change, Form, Row, Shape, Value};
use syncline_common::codec::Malformed;
use syncline_common::definition::Label;
use syncline_common::definition::import::Import;
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::Table;
use syncline_common::{Fault, Position, Result};

use crate::target::table::Target;

/// Types whose values hash the same in text and in binary, and are equal only when identical.
const INTEGERS: [u32; 3] = [20, 21, 23];
const TEXTS: [u32; 2] = [25, 1043];
const UUID: u32 = 2950;
/// Integers that differ only in this many low bits stay together, so that groups do not compete for the same pages.
/// Left to itself, a run outlasts a batch: rising keys then go in at the index's end, which is the cheapest place.
const DEFINED_RUN_BITS: u32 = 8;
const AUTOMATIC_RUN_BITS: u32 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Split {
    Hash { parts: usize, run_bits: u32, seed: u32 },
    Ranges(Vec<i64>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Route {
    /// The first of the groups that share the table.
    first: usize,
    /// The columns that decide, and how.
    split: Option<(Vec<String>, Split)>,
}

/// It is stored on the target for as long as the groups' positions differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grouping {
    pub names: Vec<String>,
    /// By the tables' ids on the source.
    routes: BTreeMap<TableId, Route>,
}

/// The key's columns that can decide a row's group, if the table can be split at all.
fn splitting_columns(source: &Table, target: &Target) -> Option<Vec<(String, bool)>> {
    let ([key], true) = (&target.traits.keys[..], target.traits.splittable) else { return None };
    let column = |number: i16| {
        let own = target.table.columns.iter().find(|column| column.number == number)?;
        let both = |types: &[u32]| {
            types.contains(&own.type_id) && source.column(&own.name).is_some_and(|sent| types.contains(&sent.type_id))
        };
        (both(&INTEGERS) || both(&TEXTS) || both(&[UUID])).then(|| (own.name.clone(), both(&INTEGERS)))
    };
    Some(key.iter().filter_map(|part| column(part.number)).collect::<Vec<_>>()).filter(|columns| !columns.is_empty())
}

fn routine(source: &Table) -> Option<&Label> {
    source.mapped.as_ref()?.routine.as_ref()
}

/// Sets of tables that must share a group, as places in `tables`.
fn families(tables: &[(&Table, &Target)]) -> Vec<Vec<usize>> {
    let mut places = BTreeMap::<u32, Vec<usize>>::new();
    for (at, (_, target)) in tables.iter().enumerate() {
        target.traits.relatives.iter().for_each(|id| places.entry(*id).or_default().push(at));
    }
    let mut ties = vec![Vec::new(); tables.len()];
    let first_reacting = tables.iter().position(|(_, target)| target.traits.reacts);
    for (at, (_, target)) in tables.iter().enumerate() {
        let referrers = target.traits.referrers.iter().filter_map(|id| places.get(id)).flatten().copied();
        for other in referrers.chain(first_reacting.filter(|_| target.traits.reacts)) {
            ties[at].push(other);
            ties[other].push(at);
        }
    }
    // Tables that feed one target table keep their order, and a routine is given its changes in the source's.
    let mut firsts = BTreeMap::new();
    for (at, (source, target)) in tables.iter().enumerate() {
        for bond in [Ok(target.table.id)].into_iter().chain(routine(source).map(Err)) {
            let first = *firsts.entry(bond).or_insert(at);
            ties[at].push(first);
            ties[first].push(at);
        }
    }
    let (mut seen, mut families) = (BTreeSet::new(), Vec::new());
    for start in 0..tables.len() {
        let (mut family, mut next) = (Vec::new(), vec![start]);
        while let Some(at) = next.pop() {
            if seen.insert(at) {
                family.push(at);
                next.extend(&ties[at]);
            }
        }
        families.extend((!family.is_empty()).then_some(family));
    }
    families
}

impl Grouping {
    /// The defined groups, then `automatic` more for the tables that none names.
    pub fn choose(tables: &[(&Table, &Target)], import: &Import, automatic: usize) -> Result<Self> {
        let (mut names, mut firsts, mut routes) = (Vec::new(), Vec::new(), BTreeMap::new());
        for group in &import.groups {
            firsts.push(names.len());
            let name =
                |part| if group.parts() == 1 { group.name.to_string() } else { format!("{}.{part}", group.name) };
            names.extend((1..=group.parts()).map(name));
        }
        let (first_automatic, mut whole) = (names.len(), 0);
        names.extend((1..=automatic).map(|part| format!("auto.{part}")));
        for family in families(tables) {
            let (source, target) = tables[family[0]];
            let wrong = |cause: String| Fault::Grouping { table: source.name.to_string(), cause };
            let group_of = |at: &usize| {
                import.groups.iter().position(|group| group.tables.iter().any(|one| one.matches(&tables[*at].0.name)))
            };
            let defined: Vec<usize> = family.iter().filter_map(group_of).collect::<BTreeSet<_>>().into_iter().collect();
            let alone = family.len() == 1
                && !target.traits.reacts
                && target.traits.referrers.is_empty()
                && routine(source).is_none();
            let columns = splitting_columns(source, target).filter(|_| alone);
            let named = |columns: Vec<(String, bool)>| columns.into_iter().map(|(name, _)| name).collect();
            let hash = |parts: usize, run_bits: u32| Split::Hash { parts, run_bits, seed: source.id };
            let route = match (&defined[..], columns) {
                ([], Some(columns)) => {
                    Route { first: first_automatic, split: Some((named(columns), hash(automatic, AUTOMATIC_RUN_BITS))) }
                }
                ([], None) => {
                    whole += 1;
                    Route { first: first_automatic + whole % automatic, split: None }
                }
                ([only], _) if import.groups[*only].parts() == 1 => Route { first: firsts[*only], split: None },
                ([only], Some(mut columns)) => {
                    let group = &import.groups[*only];
                    let split = group.ranges.clone().map_or(hash(group.parts(), DEFINED_RUN_BITS), Split::Ranges);
                    if group.ranges.is_some() {
                        columns = columns.into_iter().filter(|(_, is_integer)| *is_integer).take(1).collect();
                    }
                    if columns.is_empty() {
                        return Err(wrong("ranges need a key with an integer column".into()));
                    }
                    Route { first: firsts[*only], split: Some((named(columns), split)) }
                }
                ([_], None) => {
                    return Err(wrong("only a table with one unique key, of integers, text or uuids, and with no foreign key, routine or replica trigger can be split".into()));
                }
                (several, _) => {
                    let groups =
                        syncline_common::pg::quote::join(several.iter().map(|at| &import.groups[*at].name), " and ");
                    return Err(wrong(format!("foreign keys or triggers tie it to tables of import groups {groups}")));
                }
            };
            routes.extend(family.iter().map(|at| (tables[*at].0.linked_id(), route.clone())));
        }
        Ok(Self { names, routes })
    }

    pub fn router(&self, shape: &Shape) -> Router {
        let Route { first, split } = self.routes.get(&shape.table).cloned().unwrap_or_default();
        let Some((names, split)) = split else { return Router::Whole(first) };
        let column = |name: &String| {
            let (at, sent) =
                shape.columns.iter().enumerate().find(|(_, sent)| sent.name == *name && sent.identifies)?;
            Some((at, sent.type_id, sent.form))
        };
        match names.iter().map(column).collect::<Option<Vec<_>>>() {
            Some(columns) => {
                let width = columns.iter().map(|(at, ..)| at + 1).max().unwrap_or_default();
                Router::Split { first, columns, split: Parts(split), width }
            }
            None => Router::Barrier,
        }
    }
}

#[derive(Debug)]
pub struct Parts(Split);

/// Routes the changes of one shape.
#[derive(Debug)]
pub enum Router {
    Whole(usize),
    Split {
        first: usize,
        columns: Vec<(usize, u32, Form)>,
        split: Parts,
        /// How many of a row's values must be read to reach them all.
        width: usize,
    },
    /// The source does not send the columns that decide.
    Barrier,
}

fn integer(bytes: &[u8], form: Form) -> Option<i64> {
    match form {
        Form::Text => std::str::from_utf8(bytes).ok()?.parse().ok(),
        Form::Binary(_) => {
            Some(bytes.iter().fold(i64::from(*bytes.first()? as i8) >> 8, |high, byte| high << 8 | i64::from(*byte)))
        }
    }
}

impl Router {
    /// The change's group. None means that it concerns more than one.
    #[inline]
    fn route<'a>(&self, change: Change<'a>, values: &mut Vec<Value<'a>>) -> Result<Option<usize>, Malformed> {
        let (first, columns, Parts(split), width) = match self {
            Router::Whole(group) => return Ok(Some(*group)),
            Router::Barrier => return Ok(None),
            Router::Split { first, columns, split, width } => (first, columns, split, width),
        };
        let mut part = |row: Row<'a>| -> Result<Option<usize>, Malformed> {
            row.split_first(*width, values)?;
            let mut hash = if let Split::Hash { seed, .. } = split { u64::from(*seed) } else { 0 };
            for (at, type_id, form) in columns {
                let Some(bytes) = values[*at].bytes() else { return Ok(None) };
                let word = match (INTEGERS.contains(type_id).then(|| integer(bytes, *form)), split) {
                    (Some(None), _) => return Ok(None),
                    (Some(Some(number)), Split::Ranges(bounds)) => {
                        return Ok(Some(bounds.partition_point(|bound| *bound <= number)));
                    }
                    (Some(Some(number)), Split::Hash { run_bits, .. }) => (number >> run_bits) as u64,
                    (None, _) if *type_id == UUID && *form == Form::Text => {
                        let last = bytes
                            .get(bytes.len().saturating_sub(8)..)
                            .and_then(|digits| std::str::from_utf8(digits).ok());
                        last.and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or_default()
                    }
                    (None, _) if *type_id == UUID => {
                        bytes.last_chunk().map_or(0, |last| u32::from_be_bytes(*last).into())
                    }
                    (None, _) => crc32fast::hash(bytes).into(),
                };
                hash = hash.wrapping_add(word).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(32);
            }
            Ok(if let Split::Hash { parts, .. } = split {
                Some(((hash as u32 as u64 * *parts as u64) >> 32) as usize)
            } else {
                None
            })
        };
        let found = match change {
            Change::Insert { new: row } | Change::Delete { old: row } | Change::Update { old: None, new: row } => {
                part(row)?
            }
            Change::Update { old: Some(old), new } => {
                Some((part(old)?, part(new)?)).filter(|(from, to)| from == to).and_then(|(from, _)| from)
            }
        };
        Ok(found.map(|part| first + part))
    }
}

/// The changes that one session applies.
#[derive(Clone, Debug, Default)]
pub enum Share {
    #[default]
    All,
    Group(Arc<Grouping>, usize),
    /// What the groups, at these positions, have not yet applied.
    Rest(Arc<Grouping>, Vec<Position>),
    /// The rows of tables that are behind the link's position, which stays where it is.
    Behind,
}

/// A transaction that no group may apply alone.
pub struct Barrier;

impl Share {
    pub fn grouping(&self) -> Option<&Arc<Grouping>> {
        match self {
            Share::All | Share::Behind => None,
            Share::Group(grouping, _) | Share::Rest(grouping, _) => Some(grouping),
        }
    }

    /// Whether it takes what belongs to a group, or with None, to all of them.
    #[inline]
    pub fn takes(&self, group: Option<usize>, commit: Position) -> Result<bool, Barrier> {
        match (self, group) {
            (Share::Group(_, own), group) => group.map(|group| group == *own).ok_or(Barrier),
            (Share::Rest(_, positions), Some(group)) => {
                Ok(positions.get(group).is_none_or(|position| commit >= *position))
            }
            (Share::Behind, group) => Ok(group.is_none()),
            _ => Ok(true),
        }
    }

    #[inline]
    pub fn group_of<'a>(
        router: Option<&Router>,
        change: Change<'a>,
        values: &mut Vec<Value<'a>>,
    ) -> Result<Option<usize>, Malformed> {
        router.map_or(Ok(None), |router| router.route(change, values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(parts: usize) -> Split {
        Split::Hash { parts, run_bits: DEFINED_RUN_BITS, seed: 0 }
    }

    fn group(type_id: u32, form: Form, split: Split, old: Option<&[u8]>, key: &[u8]) -> Option<usize> {
        let row = |key: &[u8]| {
            let mut row = Vec::new();
            Value::Bytes(key).write(form, &mut row);
            row
        };
        let (old, new) = (old.map(row), row(key));
        let router = Router::Split { first: 10, columns: vec![(0, type_id, form)], split: Parts(split), width: 1 };
        router.route(Change::Update { old: old.as_deref().map(Row), new: Row(&new) }, &mut Vec::new()).unwrap()
    }

    #[test]
    fn a_row_has_one_group_in_text_and_in_binary_and_groups_share_evenly() {
        let mut shares = [0; 4];
        for key in (-50_000i32..50_000).step_by(250) {
            let binary = group(23, Form::Binary(23), hash(4), None, &key.to_be_bytes());
            assert_eq!(binary, group(23, Form::Text, hash(4), None, key.to_string().as_bytes()));
            shares[binary.unwrap() - 10] += 1;
            let (bytes, text) = ((key as u32 as u128).to_be_bytes(), format!("00000000-0000-0000-0000-0000{key:08x}"));
            assert_eq!(
                group(UUID, Form::Binary(UUID), hash(7), None, &bytes),
                group(UUID, Form::Text, hash(7), None, text.as_bytes())
            );
        }
        assert!(shares.iter().all(|share| (85..115).contains(share)), "{shares:?}");
    }

    #[test]
    fn a_range_starts_at_its_bound_and_a_key_that_crosses_one_is_a_barrier() {
        let at = |old: Option<&[u8]>, key: &[u8]| group(20, Form::Text, Split::Ranges(vec![0, 100]), old, key);
        assert_eq!([at(None, b"-1"), at(None, b"0"), at(None, b"99"), at(None, b"100")], [10, 11, 11, 12].map(Some));
        assert_eq!([at(Some(b"1"), b"2"), at(Some(b"1"), b"200")], [Some(11), None]);
    }
}
