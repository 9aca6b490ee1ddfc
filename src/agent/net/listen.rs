//! Listening for callers who may be anyone.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

/// How long a caller has to make itself known.
const GREETING: Duration = Duration::from_secs(30);
/// How many callers beyond the expected ones may be doing so at once.
const STRANGERS: usize = 128;
/// An expected caller may come by the Service's address, by its name and by this pod's address, all at once.
const ROUTES: usize = 3;

/// Listens on one address, or on all.
pub fn bind(address: Option<&str>, port: u16) -> Result<TcpListener> {
    let listener = match address {
        Some(address) => {
            bind_to(address.parse().context("the replica's address is not an IP address")?, port)
        }
        None => bind_to(Ipv6Addr::UNSPECIFIED.into(), port)
            .or_else(|_| bind_to(Ipv4Addr::UNSPECIFIED.into(), port)),
    };
    listener.with_context(|| format!("cannot listen on port {port}"))
}

fn bind_to(address: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind((address, port).into())?;
    // A whole gang may call at once. The kernel lowers this to its own limit.
    socket.listen(u16::MAX.into())
}

/// Answers one HTTP request from each caller. `longest` limits a request's head.
pub async fn serve_http(
    listener: TcpListener,
    longest: usize,
    respond: impl AsyncFn(Request<Incoming>) -> http::Result<Response<String>>,
) {
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(longest);
    let service = service_fn(|request| respond(request));
    serve(listener, 0, async |stream| http.serve_connection(TokioIo::new(stream), service).await).await;
}

/// Greets each caller. When there are too many, the oldest goes, so that idle ones cannot shut others out.
pub async fn serve<T>(listener: TcpListener, expected: usize, greet: impl AsyncFn(TcpStream) -> T) {
    let mut greetings = FuturesUnordered::new();
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = greetings.next() => {}
            accepted = listener.accept() => {
                let Ok((stream, _)) = accepted else {
                    // Out of descriptors, most likely.
                    sleep(Duration::from_millis(50)).await;
                    continue;
                };
                let (greeting, handle) = abortable(timeout(GREETING, greet(stream)));
                greetings.push(greeting);
                oldest_first.push_back(handle);
                if oldest_first.len() > ROUTES * expected + STRANGERS
                    && let Some(oldest) = oldest_first.pop_front()
                {
                    oldest.abort();
                }
            }
        }
    }
}
