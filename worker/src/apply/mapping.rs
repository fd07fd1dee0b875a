//! How the columns that the source sends fit a target table, and how a row is found there. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use syncline_common::change::{Form, SentColumn, Shape};
use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::{Column, Filled};
use syncline_common::pg::quote;
use syncline_common::pg::types::{COMPARABLE, TEXT, TEXT_ARRAY};

use crate::target::table::{KeyColumn, Target};

/// How many comparable columns narrow the search for a row that has no key.
const NARROWING_COLUMNS: usize = 3;

/// How a parameter becomes a value of its column's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    /// It has that type.
    None,
    /// It is that type's text.
    FromText,
    /// It has the source's type, which differs. Going by way of text refuses a fraction that a cast to an integer would round.
    ViaText,
}

#[derive(Debug)]
pub struct Many {
    pub array_type: u32,
    pub element_type: u32,
    /// There are no arrays of arrays. So each array goes inside a row of the table's own type whose other columns are
    /// null, and these are the bytes before and after it.
    pub wrapping: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Debug)]
pub struct Bound {
    /// Quoted.
    pub name: String,
    pub form: Form,
    pub parameter_type: u32,
    /// How many values go in one parameter, where they can.
    pub many: Option<Many>,
    pub conversion: Conversion,
    /// The type under any domains, with no length. A cast to a type with a length would cut values short in silence.
    pub base: String,
    pub is_domain: bool,
    pub is_array: bool,
    pub declared: String,
    pub filled: Filled,
    /// For a constant, its value in the binary form of its column.
    pub fixed: Option<Vec<u8>>,
}

impl Bound {
    /// The value that the parameter or column `given` stands for.
    pub fn value(&self, given: &str) -> String {
        match self.conversion {
            Conversion::None => given.into(),
            Conversion::FromText => format!("{given}::{}", self.base),
            Conversion::ViaText => {
                format!("(CASE WHEN {given} IS NOT NULL THEN pg_catalog.format('%s', {given}) END)::{}", self.base)
            }
        }
    }

    /// The column of table `t`, in a form that operators resolve for.
    pub fn stored(&self) -> String {
        if self.is_domain { format!("t.{}::{}", self.name, self.base) } else { format!("t.{}", self.name) }
    }
}

#[derive(Debug)]
pub enum Finder {
    /// By a unique index, whose operators come with each column unless it is no B-tree.
    Key(Vec<Option<BTreeMap<u8, String>>>),
    /// By rows whose identifying columns print the same. Equality will not do: some types have none, and others
    /// call different values equal. The columns listed narrow the search first.
    Image { narrowing: Vec<usize>, indexed: bool },
}

/// Columns are numbered as in the shape.
#[derive(Debug)]
pub struct Mapping {
    /// Tells this mapping's statements from others'.
    pub serial: u32,
    pub shape: Shape,
    pub target: Arc<Target>,
    pub columns: Vec<Bound>,
    /// The columns by which a row is found.
    pub key: Vec<usize>,
    pub finder: Finder,
    /// The columns that are part of any unique key.
    pub unique: Vec<usize>,
    /// The columns that an insert sets.
    pub written: Vec<usize>,
    /// Whether the target has columns of its own, whose values an update must keep.
    pub has_extras: bool,
    /// Whether an update can stand for a delete and an insert of one key.
    pub replaces_by_update: bool,
}

impl Mapping {
    pub fn new(serial: u32, shape: Shape, target: Arc<Target>) -> Result<Self, String> {
        let own_column = |sent: &SentColumn| {
            target
                .table
                .column(&sent.name)
                .ok_or_else(|| format!("it has no column {} on the target", quote::shown(&sent.name)))
        };
        let own: Vec<&Column> = shape.columns.iter().map(own_column).collect::<Result<_, _>>()?;
        let columns = shape.columns.iter().zip(&own).map(|(sent, own)| bind(sent, own, &target));
        let columns: Vec<Bound> = columns.collect::<Option<_>>().ok_or("one of its types is unknown on the target")?;
        let identifying: Vec<usize> = (0..own.len()).filter(|at| shape.columns[*at].identifies).collect();
        // A null in a unique index names no row. The source's own key holds none.
        let usable = |part: &KeyColumn| {
            identifying
                .iter()
                .copied()
                .find(|at| own[*at].number == part.number && (own[*at].not_null || !shape.full_identity))
        };
        let found =
            target.traits.keys.iter().find_map(|key| Some((key.iter().map(usable).collect::<Option<Vec<_>>>()?, key)));
        let (key, finder) = match found {
            Some((key, parts)) => (key, Finder::Key(parts.iter().map(|part| part.operators.clone()).collect())),
            None => {
                // A declared scale or precision could have rounded the stored value.
                let comparable = |at: &usize| {
                    let (own, sent) = (own[*at], &shape.columns[*at]);
                    COMPARABLE.contains(&own.type_id)
                        && (own.modifier < 0 || (own.type_id, own.modifier) == (sent.type_id, sent.modifier))
                };
                let is_indexed = |at: &usize| target.traits.indexed.contains(&own[*at].number);
                let mut narrowing: Vec<usize> = identifying.iter().copied().filter(comparable).collect();
                narrowing.sort_by_key(|at| !is_indexed(at));
                narrowing.truncate(NARROWING_COLUMNS);
                let indexed = narrowing.first().is_some_and(is_indexed);
                (identifying, Finder::Image { narrowing, indexed })
            }
        };
        let written: Vec<usize> = (0..own.len()).filter(|at| !own[*at].generated()).collect();
        let has_extras = target.table.columns.iter().filter(|column| !column.generated()).count() > written.len();
        let is_unique = |at: &usize| target.traits.keys.iter().flatten().any(|part| part.number == own[*at].number);
        let unique = (0..own.len()).filter(is_unique).collect();
        let settable = |at: &usize| key.contains(at) || own[*at].filled != Filled::Identity;
        let replaces_by_update = !has_extras && target.traits.splittable && written.iter().all(settable);
        Ok(Self { serial, shape, target, columns, key, finder, unique, written, has_extras, replaces_by_update })
    }

    pub fn merges(&self) -> bool {
        self.shape.mapped.as_ref().is_some_and(|mapped| mapped.mode == Mode::Merge)
    }

    /// The columns that narrow the search for a row that has no key.
    pub fn narrowing(&self) -> &[usize] {
        if let Finder::Image { narrowing, .. } = &self.finder { narrowing } else { &[] }
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    pub fn names(&self, columns: &[usize]) -> String {
        quote::join(columns.iter().map(|at| &self.columns[*at].name), ", ")
    }

    /// Whether these columns can be passed as one array each.
    pub fn takes_arrays(&self, columns: &[usize]) -> bool {
        !columns.is_empty() && columns.iter().all(|at| self.columns[*at].many.is_some())
    }
}

fn wrapped(own: &Column, target: &Target) -> Many {
    let ((element_type, array_type), columns) = (target.traits.row_type, &target.table.columns);
    let nulls = |columns: &[Column]| -> Vec<u8> {
        columns.iter().flat_map(|column| [column.type_id, u32::MAX]).flat_map(u32::to_be_bytes).collect()
    };
    let at = columns.partition_point(|column| column.number < own.number);
    let before =
        [&(columns.len() as u32).to_be_bytes()[..], &nulls(&columns[..at]), &own.type_id.to_be_bytes()].concat();
    Many { array_type, element_type, wrapping: Some((before, nulls(&columns[at + 1..]))) }
}

fn bind(sent: &SentColumn, own: &Column, target: &Target) -> Option<Bound> {
    let (base_id, base) = target.types.base(own.type_id)?;
    let (conversion, parameter_type, array_type) = match sent.form {
        Form::Text => (Conversion::FromText, TEXT, Some(TEXT_ARRAY)),
        Form::Binary(id) if target.types.binary_as(own.type_id) == Some(id) => (Conversion::None, base_id, base.array),
        Form::Binary(id) => (Conversion::ViaText, id, target.types.base(id)?.1.array),
    };
    let many = match array_type {
        Some(array_type) => Some(Many { array_type, element_type: parameter_type, wrapping: None }),
        None => (conversion == Conversion::None).then(|| wrapped(own, target)),
    };
    Some(Bound {
        name: quote::name(&own.name),
        form: sent.form,
        parameter_type,
        many,
        conversion,
        base: base.sql.clone(),
        is_domain: base_id != own.type_id,
        is_array: base.array_of.is_some(),
        declared: own.declared.clone(),
        filled: own.filled,
        fixed: None,
    })
}
