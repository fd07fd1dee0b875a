//! The `syncline` binary against real servers.

mod cases;
mod cluster;
mod conflicts;
mod connections;
mod control;
mod copy;
mod faults;
mod following;
mod groups;
mod lab;
mod network;
mod refusals;
mod schema;
mod trust;
