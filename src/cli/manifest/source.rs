//! From `-f` to text.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

const MAX_BYTES: u64 = 16 << 20;

/// The path itself or, for a folder, the manifests in it by name.
pub fn files(path: &Path, recursive: bool) -> io::Result<Vec<PathBuf>> {
    if path == "-" || !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut found = Vec::new();
    for entry in entries {
        let path = entry.path();
        // A link is not a folder here, so a loop of links is never followed.
        if recursive && entry.file_type()?.is_dir() {
            found.extend(files(&path, true)?);
        } else if !path.is_dir()
            && path.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json")
        {
            found.push(path);
        }
    }
    Ok(found)
}

pub fn read(path: &Path) -> Result<String> {
    let reader: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "is larger than {} MiB: split it", MAX_BYTES >> 20);
    decode(&bytes)
}

/// UTF-8, or the UTF-16 that PowerShell's `>` writes.
fn decode(bytes: &[u8]) -> Result<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => Some(text.to_owned()),
            Err(error) => {
                let line = rest[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
                bail!("line {line} is not UTF-8: save the file as UTF-8");
            }
        },
    };
    match text {
        Some(text) if !text.contains('\0') => Ok(text),
        _ => bail!("is neither UTF-8 nor UTF-16 with a byte order mark: save it as UTF-8"),
    }
}
