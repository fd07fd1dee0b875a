use bytes::Bytes;
use tokio::sync::Notify;

use super::*;
use crate::identity::{Authority, Role};

const PIECES: usize = 20;

/// Sends each caller more than a stream's window, and says when it has nearly filled one.
struct Flood(Notify);

impl Handler for Flood {
    type Request = ();

    async fn handle(&self, _: &Identity, (): (), stream: &mut Stream) -> Result<()> {
        for number in 0..PIECES {
            if number == 11 {
                self.0.notify_one();
            }
            stream.outgoing.send_raw(Bytes::from(vec![0; 1 << 20])).await?;
        }
        Ok(())
    }
}

fn flooding_node() -> (Arc<Endpoint>, Contact, Arc<Flood>, Credentials) {
    let (authority, name) = (Authority::new(Duration::from_secs(600)).unwrap(), "node".parse::<Label>().unwrap());
    let credentials =
        authority.credentials(&Identity { id: 1, role: Role::Agent, name: Some(name.clone()) }, None, vec![]).unwrap();
    let (server, flood) =
        (Endpoint::listen(&credentials, ([127, 0, 0, 1], 0).into()).unwrap(), Arc::new(Flood(Notify::new())));
    let contact = Contact { id: 1, name, address: server.address().to_string() };
    tokio::spawn(server.serve(flood.clone()));
    (Endpoint::caller(&credentials).unwrap(), contact, flood, credentials)
}

#[tokio::test]
async fn streams_that_nobody_reads_hold_up_no_other_on_their_connection() {
    let (caller, contact, flood, _) = flooding_node();
    let play = async {
        // Together these hold more than the connection's send window.
        let mut stalled = Vec::new();
        for _ in 0..3 {
            stalled.push(caller.open(&contact, &()).await.unwrap());
            flood.0.notified().await;
        }
        let mut live = caller.open(&contact, &()).await.unwrap();
        for _ in 0..PIECES {
            assert_eq!(live.incoming.receive_raw().await.unwrap().len(), 1 << 20);
        }
    };
    tokio::time::timeout(Duration::from_secs(90), play).await.expect("a stream was held up");
}

#[tokio::test]
async fn a_peer_with_another_protocol_version_is_told_so() {
    let (caller, contact, _, credentials) = flooding_node();
    *lock(&caller.client) = config::tls(&credentials, b"syncline/2").unwrap().0;
    let fault = caller.call::<()>(&contact, &()).await.unwrap_err();
    assert!(fault.to_string().contains("another version of the protocol"), "{fault}");
}
