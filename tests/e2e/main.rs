//! The `syncline` binary against real servers.

mod cases;
mod cluster;
mod conflicts;
mod connections;
mod control;
mod copy;
mod faults;
mod following;
mod import_groups;
mod network;
mod refusals;
mod schema;
mod sync_commands;
mod sync_faults;
mod sync_points;
mod trust;
