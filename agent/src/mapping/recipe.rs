//! Rewriting changes as their tables' rules say, on their way into frames. No I/O.

use std::sync::Arc;

use foldhash::HashMap;
use syncline_common::Position;
use syncline_common::change::{Begin, Change, Form, Record, Row, SentColumn, Shape, Value};
use syncline_common::codec::{self, Malformed};
use syncline_common::definition::rule::Mode;
use syncline_common::frame::Builder;
use syncline_common::pg::{EPOCH_MICROS, quote};

use super::record::Timeline;
use super::{Binding, Slot};

/// How one binding rewrites the rows of one shape. Columns are numbered as the source sends them.
struct Recipe {
    shape: Arc<[u8]>,
    mode: Mode,
    /// With none, the binding does not fit the shape.
    slots: Option<Vec<(Slot, SentColumn)>>,
    filtered: Vec<usize>,
    /// The columns of the key, and those of the filter.
    watched: Vec<usize>,
    keyless: bool,
}

/// What a history's row says of its change.
#[derive(Clone, Copy)]
struct Stamp {
    kind: &'static str,
    begin: Begin,
    number: u64,
}

impl Recipe {
    fn new(binding: &Binding, source: &Shape, binary: bool) -> Self {
        let filter = binding.mapped.filter.iter().flat_map(|filter| &filter.columns).map(|(name, _)| name);
        let find = |name: &String| {
            let at = source.columns.iter().position(|sent| sent.name == *name && sent.identifies);
            at.ok_or_else(|| {
                format!("no longer logs the old values of column {}, which its mapping needs,", quote::shown(name))
            })
        };
        let (keyless, width) = (binding.key.is_empty(), filter.clone().count());
        let mut watched = filter.chain(&binding.key).map(find).collect::<Result<Vec<usize>, String>>();
        if binding.needs_full && !source.full_identity {
            watched = Err("lost the REPLICA IDENTITY FULL that its mapping needs".into());
        }
        let column = |(name, slot): (String, Slot)| {
            let identifies = keyless || binding.mapped.key.contains(&name);
            let column = match (&slot, slot.own_type().unwrap_or_default()) {
                (Slot::New(at) | Slot::Old(at), _) => SentColumn { name, identifies, ..source.columns[*at].clone() },
                (_, (type_id, _)) => {
                    let form =
                        if binary && !matches!(slot, Slot::Constant(_)) { Form::Binary(type_id) } else { Form::Text };
                    SentColumn { name, identifies, form, type_id, modifier: -1 }
                }
            };
            (slot, column)
        };
        let slots: Vec<_> =
            binding.layout(source.columns.iter().map(|sent| &sent.name)).into_iter().map(column).collect();
        let filtered: Vec<usize> = watched.iter().flatten().take(width).copied().collect();
        let for_filter = filtered.iter().map(|at| SentColumn {
            name: String::new(),
            identifies: false,
            ..source.columns[*at].clone()
        });
        let shape = Shape {
            table: binding.id_of(source.table as u32),
            name: binding.name.clone(),
            full_identity: keyless,
            columns: for_filter
                .chain(slots.iter().map(|(_, column)| column.clone()))
                .filter(|_| watched.is_ok())
                .collect(),
            mapped: watched.is_ok().then(|| binding.mapped.clone()),
            misfit: watched.clone().err(),
        };
        let (shape, mode, slots) = (codec::encode(&shape).into(), binding.rule.mode, watched.is_ok().then_some(slots));
        Self { shape, mode, slots, filtered, watched: watched.unwrap_or_default(), keyless }
    }

    /// Writes one row. The filter judges `judged`, and with `only_key` all else is left null.
    #[inline]
    fn write(&self, out: &mut Vec<u8>, judged: &[Value], [old, new]: [&[Value]; 2], only_key: bool, stamp: Stamp) {
        out.clear();
        // A TRUNCATE has no values, and passes every filter.
        self.filtered.iter().for_each(|at| judged.get(*at).unwrap_or(&Value::Unchanged).write(Form::Text, out));
        for (slot, SentColumn { form, identifies, .. }) in self.slots.iter().flatten() {
            let mut put = |number: u64, text: &dyn Fn() -> String| match form {
                Form::Binary(_) => Value::Bytes(&number.to_be_bytes()).write(*form, out),
                Form::Text => Value::Bytes(text().as_bytes()).write(*form, out),
            };
            let Stamp { kind, begin: Begin { commit, unix_micros }, number } = stamp;
            match slot {
                _ if only_key && !identifies => Value::Null.write(*form, out),
                Slot::New(at) => new.get(*at).unwrap_or(&Value::Null).write(*form, out),
                Slot::Old(at) => old.get(*at).unwrap_or(&Value::Null).write(*form, out),
                Slot::Constant(text) => Value::Bytes(text.as_bytes()).write(*form, out),
                Slot::Kind => Value::Bytes(kind.as_bytes()).write(*form, out),
                Slot::Time => {
                    put(unix_micros.saturating_sub(EPOCH_MICROS) as u64, &|| syncline_common::time_text(unix_micros))
                }
                Slot::Position => put(commit.0, &|| commit.to_string()),
                Slot::Number => put(number, &|| number.to_string()),
            }
        }
    }

    /// `old` and `new` are empty where the change has no such row.
    #[inline]
    fn rewrite<'a>(
        &self,
        [old, new]: [&[Value]; 2],
        whole: &[Value],
        stamp: Stamp,
        [first, second]: &'a mut [Vec<u8>; 2],
    ) -> Change<'a> {
        let differs =
            |columns: &[usize]| !old.is_empty() && !new.is_empty() && columns.iter().any(|at| old[*at] != whole[*at]);
        if self.slots.is_none() {
            return Change::Insert { new: Row(&[]) };
        } else if self.mode == Mode::History {
            self.write(second, if new.is_empty() { old } else { whole }, [old, whole], false, stamp);
            // It is recorded if either row passes the filter, so the worker is given both to judge.
            if differs(&self.filtered) {
                self.write(first, old, [old, whole], false, stamp);
                return Change::Update { old: Some(Row(first)), new: Row(second) };
            }
            return Change::Insert { new: Row(second) };
        }
        let with_old = new.is_empty() || (self.keyless && !old.is_empty()) || differs(&self.watched);
        if with_old {
            self.write(first, old, [&[], old], true, stamp);
        }
        if new.is_empty() {
            return Change::Delete { old: Row(first) };
        }
        let may_be_missing =
            self.mode == Mode::Merge || with_old || self.watched.iter().any(|at| new[*at] == Value::Unchanged);
        self.write(second, whole, [&[], if may_be_missing { whole } else { new }], false, stamp);
        match stamp.kind {
            "insert" => Change::Insert { new: Row(second) },
            _ => Change::Update { old: with_old.then_some(Row(first)), new: Row(second) },
        }
    }
}

/// One of the source's shapes, with what is made of it from each position on. No recipe means that it stays as it is.
struct Known {
    encoded: Arc<[u8]>,
    source: Shape,
    periods: Vec<(Position, Vec<Recipe>)>,
}

impl Known {
    fn recipes(&self, commit: Position) -> &[Recipe] {
        self.periods.iter().rfind(|(since, _)| *since <= commit).map_or(&[], |(_, recipes)| recipes)
    }
}

pub struct Shaper {
    timeline: Arc<Timeline>,
    binary: bool,
    /// By the address of the encoded shape.
    known: HashMap<usize, Known>,
    stamp: Stamp,
    rows: [Vec<u8>; 2],
    /// Kept only for their capacity.
    values: [Vec<Value<'static>>; 3],
}

/// An empty vector's memory, for values of another lifetime.
fn recycled<'a, 'b>(mut values: Vec<Value<'a>>) -> Vec<Value<'b>> {
    values.clear();
    values.into_iter().map(|_| Value::Null).collect()
}

impl Shaper {
    pub fn new(timeline: Arc<Timeline>, binary: bool) -> Self {
        let stamp = Stamp { kind: "", begin: Begin { commit: Position::default(), unix_micros: 0 }, number: 0 };
        Self {
            timeline,
            binary,
            known: HashMap::default(),
            stamp,
            rows: Default::default(),
            values: Default::default(),
        }
    }

    /// Must be given each shape before a record names it.
    pub fn learn(&mut self, encoded: &Arc<[u8]>, source: Shape) {
        let Some(periods) = self.timeline.get(&(source.table as u32)) else { return };
        let recipes =
            |bindings: &[Binding]| bindings.iter().map(|binding| Recipe::new(binding, &source, self.binary)).collect();
        let periods = periods.iter().map(|(since, bound)| (*since, recipes(&bound.bindings))).collect();
        if self.known.len().is_power_of_two() {
            self.known.retain(|_, known| Arc::strong_count(&known.encoded) > 1);
        }
        self.known.insert(encoded.as_ptr().addr(), Known { encoded: encoded.clone(), source, periods });
    }

    /// Passes a record on. It names tables by their places in `shapes`.
    #[inline]
    pub fn push(&mut self, builder: &mut Builder, shapes: &[Arc<[u8]>], record: Record<'_>) -> Result<(), Malformed> {
        match record {
            Record::Begin(begin) => self.stamp = Stamp { kind: "", begin, number: 0 },
            Record::Change { shape, change } => return self.change(builder, &shapes[shape as usize], change),
            Record::Truncate { shapes: places } => {
                return self.truncate(builder, places.iter().map(|place| &shapes[*place as usize]));
            }
            Record::Event(_) | Record::Commit { .. } => {}
        }
        builder.push(&record)
    }

    #[inline]
    fn change(&mut self, builder: &mut Builder, shape: &Arc<[u8]>, change: Change<'_>) -> Result<(), Malformed> {
        (self.stamp.kind, self.stamp.number) = (change.word(), self.stamp.number + 1);
        let known = self
            .known
            .get(&shape.as_ptr().addr())
            .map(|known| (&known.source.columns, known.recipes(self.stamp.begin.commit)));
        let Some((columns, recipes @ [_, ..])) = known else {
            let shape = builder.shapes.place(shape);
            return builder.push(&Record::Change { shape, change });
        };
        let [mut old, mut new, mut whole] = std::mem::take(&mut self.values).map(recycled);
        if let Change::Update { old: Some(row), .. } | Change::Delete { old: row } = change {
            row.split(columns.len(), &mut old)?;
        }
        if let Change::Update { new: row, .. } | Change::Insert { new: row } = change {
            row.split(columns.len(), &mut new)?;
        }
        whole.extend_from_slice(&new);
        for ((value, earlier), column) in whole.iter_mut().zip(&old).zip(columns) {
            if *value == Value::Unchanged && column.identifies {
                *value = *earlier;
            }
        }
        for recipe in recipes {
            let (shape, change) =
                (builder.shapes.place(&recipe.shape), recipe.rewrite([&old, &new], &whole, self.stamp, &mut self.rows));
            builder.push(&Record::Change { shape, change })?;
        }
        self.values = [old, new, whole].map(recycled);
        Ok(())
    }

    fn truncate<'a>(
        &mut self,
        builder: &mut Builder,
        shapes: impl Iterator<Item = &'a Arc<[u8]>>,
    ) -> Result<(), Malformed> {
        (self.stamp.kind, self.stamp.number) = ("truncate", self.stamp.number + 1);
        let mut emptied = Vec::new();
        for shape in shapes {
            let recipes =
                self.known.get(&shape.as_ptr().addr()).map_or(&[][..], |known| known.recipes(self.stamp.begin.commit));
            emptied.extend(recipes.is_empty().then(|| shape.clone()));
            for recipe in recipes {
                if recipe.mode == Mode::History {
                    let (shape, change) = (
                        builder.shapes.place(&recipe.shape),
                        recipe.rewrite([&[], &[]], &[], self.stamp, &mut self.rows),
                    );
                    builder.push(&Record::Change { shape, change })?;
                } else {
                    emptied.push(recipe.shape.clone());
                }
            }
        }
        let shapes: Vec<u32> = emptied.iter().map(|shape| builder.shapes.place(shape)).collect();
        if shapes.is_empty() { Ok(()) } else { builder.push(&Record::Truncate { shapes }) }
    }
}
