//! The `syncline` binary against real servers.

mod cases;
mod cluster;
mod connections;
mod copy;
mod faults;
mod following;
mod lab;
mod network;
mod refusals;
mod schema;
mod trust;
