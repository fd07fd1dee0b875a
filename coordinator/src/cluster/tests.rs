use super::*;

pub fn label(name: &str) -> Label {
    name.parse().unwrap()
}

fn member(id: MemberId, role: Role, key: u8) -> Member {
    Member { id, role, address: Some(format!("host:{id}")), public_key: Der(vec![key]), draining: false }
}

pub fn perform(cluster: &mut Cluster, operation: Operation) -> Result<()> {
    cluster.apply(Proposal { command: None, operation })
}

/// Coordinator c (1), agents a2 and a3, workers w4 and w5, and links l0 and so on.
pub fn cluster(links: usize) -> Cluster {
    let mut cluster = Cluster::found(7, label("c"), member(1, Role::Coordinator, 0));
    for (id, role) in [(2, Role::Agent), (3, Role::Agent), (4, Role::Worker), (5, Role::Worker)] {
        let name = label(&format!("{}{id}", &role.word()[..1]));
        perform(&mut cluster, Operation::Join { name, member: member(id, role, 0), by_token: false }).unwrap();
    }
    let database = || "host=db".to_string().try_into().unwrap();
    let link = |number| (label(&format!("l{number}")), definition::Link::between(database(), database()));
    perform(
        &mut cluster,
        Operation::Apply(Definitions { links: (0..links).map(link).collect(), ..Definitions::default() }),
    )
    .unwrap();
    cluster
}

#[test]
fn a_token_joins_once_though_the_join_may_be_retried() {
    let mut cluster = cluster(0);
    let mut join = |name, id, key| {
        perform(
            &mut cluster,
            Operation::Join { name: label(name), member: member(id, Role::Agent, key), by_token: false },
        )
    };
    assert_eq!(join("a2", 2, 0), Ok(()));
    assert!(join("a2", 2, 1).is_err() && join("other", 2, 0).is_err() && join("a2", 9, 0).is_err());
    perform(&mut cluster, Operation::Remove { member: label("a2") }).unwrap();
    assert!(
        perform(
            &mut cluster,
            Operation::Join { name: label("a2"), member: member(2, Role::Agent, 0), by_token: false }
        )
        .is_err()
    );
}

#[test]
fn a_command_that_is_sent_again_does_not_undo_a_later_one() {
    let mut cluster = cluster(1);
    let stop =
        Proposal { command: Some(1), operation: Operation::Order(vec![(label("l0"), Order::Stop(Stop::Force))]) };
    let start = Proposal { command: Some(2), operation: Operation::Order(vec![(label("l0"), Order::Start)]) };
    [stop.clone(), start, stop].into_iter().for_each(|proposal| cluster.apply(proposal).unwrap());
    assert!(cluster.links[&label("l0")].running);
}

#[test]
fn a_refused_operation_changes_nothing() {
    let (mut cluster, before) = (cluster(1), cluster(1));
    assert!(
        perform(&mut cluster, Operation::Order(["l0", "l1"].map(|name| (label(name), Order::Start)).into())).is_err()
    );
    assert!(perform(&mut cluster, Operation::Remove { member: label("c") }).is_err());
    assert_eq!(cluster, before);
}

#[test]
fn a_move_decided_on_an_old_epoch_is_void_and_a_node_sees_only_its_own_links() {
    let mut cluster = cluster(2);
    let moves = [4, 5].map(|to| Move { link: label("l0"), side: Side::Target, from_epoch: 0, to, back: false });
    perform(&mut cluster, Operation::Place(moves.into())).unwrap();
    assert_eq!(cluster.links[&label("l0")].worker, Seat { node: Some(4), previous: None, epoch: 1 });
    assert_eq!((cluster.view(4).links.len(), cluster.view(5).links.len()), (1, 0));
}
