//! A long path on loopback: relays that delay what passes, and count it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

const BUFFER_BYTES: usize = 256 << 10;
/// What fits in an Ethernet frame. A longer datagram is dropped, as on a real path.
const DATAGRAM_BYTES: usize = 1472;

/// Its threads last as long as the process.
#[derive(Clone)]
pub struct Path {
    delay: Duration,
    bytes: Arc<AtomicU64>,
}

impl Path {
    pub fn new(round_trip: Duration) -> Self {
        Self { delay: round_trip / 2, bytes: Arc::default() }
    }

    /// What has passed in both directions since the last call.
    pub fn take_bytes(&self) -> u64 {
        self.bytes.swap(0, Ordering::Relaxed)
    }

    /// Returns a function whose argument is delivered after the delay.
    fn line<F: FnMut(&[u8]) + Send + 'static>(&self, mut deliver: F) -> impl Fn(&[u8]) + Send + use<F> {
        let ((sender, receiver), Self { delay, bytes }) = (mpsc::channel::<(Instant, Vec<u8>)>(), self.clone());
        spawn(move || {
            for (due, piece) in receiver {
                sleep(due.saturating_duration_since(Instant::now()));
                deliver(&piece);
            }
        });
        move |piece| {
            bytes.fetch_add(piece.len() as u64, Ordering::Relaxed);
            sender.send((Instant::now() + delay, piece.into())).unwrap();
        }
    }

    /// Returns the port that leads to this one. It acknowledges at once, so TCP's windows never hold a sender back.
    pub fn tcp(&self, port: u16) -> u16 {
        let (listener, path) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let own = listener.local_addr().unwrap().port();
        spawn(move || {
            for near in listener.incoming().map(Result::unwrap) {
                let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
                path.pass(near.try_clone().unwrap(), far.try_clone().unwrap());
                path.pass(far, near);
            }
        });
        own
    }

    fn pass(&self, mut from: TcpStream, mut to: TcpStream) {
        to.set_nodelay(true).unwrap();
        let send = self
            .line(move |piece| drop(if piece.is_empty() { to.shutdown(Shutdown::Both) } else { to.write_all(piece) }));
        spawn(move || {
            let mut buffer = vec![0; BUFFER_BYTES];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                send(&buffer[..length]);
                // Waking for each message would slow the sender as no network does.
                sleep(Duration::from_micros(if length < BUFFER_BYTES { 300 } else { 0 }));
            }
            send(&[]);
        });
    }

    /// Returns the address that leads to this one.
    pub fn udp(&self, address: &str) -> String {
        let (near, path, address) = (udp_socket(), self.clone(), address.to_string());
        let own = near.local_addr().unwrap().to_string();
        spawn(move || {
            let (mut lines, mut buffer) = (HashMap::new(), vec![0; BUFFER_BYTES]);
            while let Ok((length, peer)) = near.recv_from(&mut buffer) {
                let send = lines.entry(peer).or_insert_with(|| {
                    let (far, near, address) = (udp_socket(), near.clone(), address.clone());
                    let (answers, back) = (far.clone(), path.line(move |piece| drop(near.send_to(piece, peer))));
                    spawn(move || {
                        let mut buffer = vec![0; BUFFER_BYTES];
                        while let Ok(length) = answers.recv(&mut buffer) {
                            (length <= DATAGRAM_BYTES).then(|| back(&buffer[..length]));
                        }
                    });
                    path.line(move |piece| drop(far.send_to(piece, &address)))
                });
                (length <= DATAGRAM_BYTES).then(|| send(&buffer[..length]));
            }
        });
        own
    }
}

fn udp_socket() -> Arc<UdpSocket> {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&socket).set_recv_buffer_size(8 << 20).unwrap();
    socket.into()
}
