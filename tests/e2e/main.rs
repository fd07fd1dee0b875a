//! The `syncline` binary against real servers.

mod cases;
mod cluster;
mod conflicts;
mod connections;
mod control;
mod copy;
mod cutover;
mod extraction;
mod failover;
mod faults;
mod following;
mod import_groups;
mod mappings;
mod merging;
mod migrations;
mod network;
mod queue_files;
mod recovery;
mod refusals;
mod routines;
mod schema;
mod sync_commands;
mod sync_faults;
mod sync_points;
mod trust;
mod verify;
