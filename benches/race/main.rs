//! Syncline beside a built-in subscription, on the same backlogs: `make bench`.
//!
//! Arguments choose among the workloads. With none, the table and the chart in the manual are rewritten.

mod report;

use syncline_lab::race::{Builtin, Workload, is_chosen, median, rounds, servers, timed};
use syncline_lab::{Node, assert_equal};

use self::report::{Figures, METHODS};

const WORKLOADS: [&[&str]; 2] = [
    &["bank", "bulk", "scatter", "single"],
    &["uuid", "wide", "tables", "orders", "unique", "rekey", "keyless", "huge", "sparse", "pinned"],
];

/// The rival's seconds, then each method's. `turn` decides who goes first.
fn drain(workload: &Workload, turn: usize) -> [f64; 3] {
    let [here, there] = servers();
    let source = here.database(&format!("{} {} VACUUM ANALYZE", workload.schema, workload.rows));
    let targets = [(); 3].map(|()| there.database(&workload.schema));
    let rival = Builtin::new(&source, &targets[0]);
    let mut nodes = [0, 1].map(|at| {
        let mut node = Node::defined(&source, &targets[at + 1], &format!("import.method = '{}'", METHODS[at]));
        node.wait();
        node.halt();
        node
    });
    let _open = source.session(&format!("{} SELECT", workload.open));
    workload.write_backlog(&source);
    let mut seconds = [0.0; 3];
    for at in (turn..turn + 3).map(|at| at % 3) {
        let took = match at.checked_sub(1).map(|at| &mut nodes[at]) {
            Some(node) => {
                let took = timed(&targets[at], || {
                    node.start();
                    node.wait();
                });
                eprint!("({:.2} s of CPU, {} MiB) ", node.processor_seconds(), node.memory_mib("VmHWM"));
                node.kill();
                took
            }
            None => {
                let took = timed(&targets[at], || {
                    rival.start();
                    rival.wait();
                });
                rival.halt();
                took
            }
        };
        seconds[at] = took.as_secs_f64();
        assert_equal(&source, &targets[at], "");
    }
    eprintln!("{}: {seconds:.2?}", workload.name);
    seconds
}

fn race(name: &str) -> Figures {
    let workload = Workload::read(name);
    let times: Vec<[f64; 3]> = (0..rounds()).map(|turn| drain(&workload, turn)).collect();
    let middle = |figure: &dyn Fn(&[f64; 3]) -> f64| median(times.iter().map(figure).collect());
    Figures {
        rival_seconds: middle(&|round| round[0]),
        ratios: [1, 2].map(|at| middle(&|round| round[0] / round[at])),
        workload,
    }
}

fn main() {
    let sets =
        WORKLOADS.map(|set| set.iter().filter(|name| is_chosen(name)).map(|name| race(name)).collect::<Vec<_>>());
    println!("{}", report::table(&sets));
    if WORKLOADS.concat().into_iter().all(is_chosen) {
        report::publish(&sets);
    }
}
