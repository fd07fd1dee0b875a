//! A campaign of random faults on a cluster under load. `FAULTS` sets its length, and `SEED` chooses another.
//!
//! A seed fixes the faults and the statements, but not the moments at which they meet.

mod faults;
mod load;
mod world;

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use syncline_lab::{Cluster, Stopper};

use self::faults::Campaign;
use self::world::World;

/// After this many faults all are mended, and every link must catch up by itself.
const SPELL: u64 = 25;

#[test]
fn random_faults_lose_repeat_and_leak_nothing() {
    let number = |name: &str, usual: u64| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (seed, count, began) = (number("SEED", 1), number("FAULTS", SPELL), Instant::now());
    println!("seed {seed}");
    let (world, mut cluster) = (World::new(), Cluster::in_namespaces(&["c1", "c2", "c3", "a1", "a2", "w1", "w2"]));
    let mut campaign = Campaign::new(seed, &world, &mut cluster);
    campaign.cluster.apply(&world.definitions());
    campaign.settle();

    let stopping = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let (_stopper, threads) = (Stopper(&stopping), load::start(scope, &world, seed, &stopping));
        for number in 1..=count {
            println!("{number} at {:.1?}: {}", began.elapsed(), campaign.strike());
            assert!(!threads.iter().any(|thread| thread.is_finished()), "a reader or a writer has failed");
            if number % SPELL == 0 || number == count {
                campaign.settle();
                campaign.verify();
            }
        }
    });
    load::end_prepared(&world).unwrap();
    campaign.settle();
    world.assert_equal();
    let tally = campaign.finish();
    world.assert_nothing_leaks(&cluster);
    println!("nothing was lost to {count} faults in {:.0?}: {tally:?}", began.elapsed());
}
