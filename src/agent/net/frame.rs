//! Messages over a socket: each is its length in four bytes, then its body.

use std::io;

use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

/// The longest message lists the gang, with all that the replicas share.
const LONGEST_FRAME: usize = 64 << 20;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}
pub type Socket = Box<dyn Duplex>;
pub type Frames<R> = FramedRead<R, LengthDelimitedCodec>;

/// A socket whose two directions can be used at once.
pub struct Connection {
    pub reader: Frames<ReadHalf<Socket>>,
    pub writer: WriteHalf<Socket>,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        Self { reader: frames(reader), writer }
    }
}

pub fn frames<R: AsyncRead>(reader: R) -> Frames<R> {
    let codec = LengthDelimitedCodec::builder().max_frame_length(LONGEST_FRAME).new_codec();
    // A leader has one for each replica, and most messages are short.
    FramedRead::with_capacity(reader, codec, 512)
}

/// A message as a frame that any number of peers can share. A peer hangs up on one that is too long.
pub fn encode(message: &impl Serialize) -> Bytes {
    let body = serde_json::to_vec(message).unwrap_or_default();
    let length = u32::try_from(body.len()).unwrap_or(u32::MAX);
    [&length.to_be_bytes()[..], &body].concat().into()
}

pub async fn write(writer: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    writer.write_all(frame).await?;
    writer.flush().await
}

pub async fn send(writer: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    write(writer, &encode(message)).await
}

pub async fn read(reader: &mut Frames<impl AsyncRead + Unpin>) -> io::Result<BytesMut> {
    reader.next().await.ok_or(io::ErrorKind::UnexpectedEof)?
}

pub async fn receive<T: DeserializeOwned>(reader: &mut Frames<impl AsyncRead + Unpin>) -> io::Result<T> {
    Ok(serde_json::from_slice(&read(reader).await?)?)
}
