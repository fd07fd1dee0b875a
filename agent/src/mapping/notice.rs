//! A row of the event table, as the events that the link's rules make of it. No I/O.

use serde::Deserialize;
use syncline_common::Position;
use syncline_common::change::{Description, Event};
use syncline_common::mapped::TableId;
use syncline_common::pg::design::{Object, ObjectKind};
use syncline_common::pg::quote;

use super::Binding;
use super::record::Timeline;

/// The source's functions speak of its own tables, and know nothing of rules.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Described(Box<Description>),
    Gone {
        table: u32,
        how: Departure,
    },
    #[serde(untagged)]
    Event(Event),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Departure {
    Dropped,
    Missing,
    Unlinked,
    Unpublished,
}

impl Notice {
    pub fn events(self, timeline: &Timeline, commit: Position) -> Vec<Event> {
        let bindings = |table: u32| {
            let period = timeline.get(&table).and_then(|periods| periods.iter().rfind(|(since, _)| *since <= commit));
            period.map_or(&[][..], |(_, bound)| &bound.bindings)
        };
        match self {
            Notice::Event(event) => vec![event],
            Notice::Described(source) => match bindings(source.table.id) {
                [] => vec![Event::Defined(source)],
                bindings => bindings.iter().map(|binding| Event::Defined(shaped(&source, binding).into())).collect(),
            },
            Notice::Gone { table, how } => {
                let event = |table: TableId| match how {
                    Departure::Dropped | Departure::Missing => {
                        Event::Dropped { table, found: matches!(how, Departure::Missing) }
                    }
                    Departure::Unlinked => Event::Unlinked { table },
                    Departure::Unpublished => Event::Unpublished { table },
                };
                match bindings(table) {
                    [] => vec![event(table.into())],
                    bindings => bindings.iter().map(|binding| event(binding.id_of(table))).collect(),
                }
            }
        }
    }
}

fn shaped(source: &Description, binding: &Binding) -> Description {
    // The mapped shape has no defaults.
    let is_needed = |object: &&Object| binding.keeps_shape || object.kind != ObjectKind::Sequence;
    Description {
        table: binding.describe(&source.table),
        occasion: source.occasion,
        watched: source.watched,
        before: None,
        supports: source.supports.iter().filter(is_needed).cloned().collect(),
        misfit: binding
            .lost_column(&source.table)
            .map(|name| format!("no longer has column {}, which its mapping needs,", quote::shown(name))),
    }
}
