//! A job's code as a gzipped tar archive: `muster submit` packs it, and each agent unpacks it.

use std::fs;
use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use crate::digest::digest;

/// Every pod fetches the archive from the API server.
pub const MAX_PACKED: usize = 4 << 20;
/// The limit on the tar stream, headers included, which therefore also limits the number of files.
pub const MAX_UNPACKED: u64 = 128 << 20;
/// The most that a Secret holds.
pub const PART_BYTES: usize = 1 << 20;
/// The key of a part in its Secret.
pub const SECRET_KEY: &str = "archive";
/// The unit of a tar stream.
const BLOCK: u64 = 512;

/// Something in a folder, by its path from there.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub path: PathBuf,
    pub mode: u32,
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub enum Kind {
    Folder,
    File { bytes: u64 },
    Link { target: PathBuf },
}

impl Entry {
    pub fn bytes(&self) -> u64 {
        if let Kind::File { bytes } = self.kind { bytes } else { 0 }
    }

    /// The most that it adds to the tar stream. A path or a target too long for its header gets blocks of its own.
    pub fn unpacked_bytes(&self) -> u64 {
        let target = if let Kind::Link { target } = &self.kind { target.as_os_str().len() } else { 0 };
        let with_header = |bytes: u64| BLOCK + bytes.next_multiple_of(BLOCK);
        let long = [self.path.as_os_str().len(), target].into_iter().filter(|length| *length >= 100);
        with_header(self.bytes()) + long.map(|length| with_header(length as u64 + 1)).sum::<u64>()
    }
}

/// The most that the tar stream takes, with the two blocks that end it.
pub fn unpacked_bytes(entries: &[Entry]) -> u64 {
    entries.iter().map(Entry::unpacked_bytes).fold(2 * BLOCK, u64::saturating_add)
}

pub fn sha256(archive: &[u8]) -> String {
    digest(archive, 64)
}

/// The same entries give the same bytes, whoever owns them and whenever they were changed.
/// `None` as soon as the archive passes [`MAX_PACKED`].
pub fn pack(folder: &Path, entries: &[Entry]) -> Result<Option<Vec<u8>>> {
    // A write past its end fails, also in the middle of a file.
    let mut room = vec![0; MAX_PACKED];
    let mut archive = tar::Builder::new(GzEncoder::new(Cursor::new(&mut room[..]), Compression::default()));
    for entry in entries {
        match append(&mut archive, folder, entry) {
            Err(error) if error.kind() == ErrorKind::WriteZero => return Ok(None),
            appended => appended.with_context(|| format!("cannot read {}", entry.path.display()))?,
        }
    }
    let length = archive.into_inner().and_then(GzEncoder::finish).map(|end| end.position() as usize);
    Ok(length.ok().map(|length| room[..length].to_vec()))
}

fn append(archive: &mut tar::Builder<impl Write>, folder: &Path, entry: &Entry) -> io::Result<()> {
    let (kind, owners_rights, content) = match entry.kind {
        Kind::Folder => (EntryType::Directory, 0o700, Vec::new()),
        Kind::File { .. } => (EntryType::Regular, 0o600, fs::read(folder.join(&entry.path))?),
        Kind::Link { .. } => (EntryType::Symlink, 0o777, Vec::new()),
    };
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    // A job may write to its code, even if the folder was read-only here.
    header.set_mode(entry.mode & 0o777 | owners_rights);
    header.set_size(content.len() as u64);
    header.set_uid(0);
    header.set_gid(0);
    match &entry.kind {
        Kind::Link { target } => archive.append_link(&mut header, &entry.path, target),
        Kind::Folder | Kind::File { .. } => archive.append_data(&mut header, &entry.path, &content[..]),
    }
}

/// Unpacks an archive that has this digest. It writes nothing outside the folder.
pub fn unpack(archive: &[u8], expected_sha256: &str, folder: &Path) -> Result<()> {
    ensure!(sha256(archive) == expected_sha256, "its Secrets do not hold what spec.code.sha256 names");
    fs::create_dir_all(folder)?;
    let mut tar = tar::Archive::new(GzDecoder::new(archive).take(MAX_UNPACKED));
    // The archive has no times, and a wheel cannot be built from files that date from 1970.
    tar.set_preserve_mtime(false);
    let unpacked = tar.entries()?.try_for_each(|entry| {
        let mut entry = entry?;
        let (path, kind) = (entry.path()?.display().to_string(), entry.header().entry_type());
        ensure!(kind.is_file() || kind.is_dir() || kind.is_symlink(), "{path} is no file, folder or link");
        ensure!(entry.unpack_in(folder)?, "{path} is outside the folder");
        Ok(())
    });
    ensure!(tar.into_inner().limit() > 0, "it is larger than {} MiB unpacked", MAX_UNPACKED >> 20);
    unpacked
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// An archive of entries that no packer would write: their paths and targets go in unchecked.
    fn raw(entries: &[(EntryType, &str, &str, u64)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for (kind, path, target, size) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_size(*size);
            header.set_cksum();
            archive.append(&header, io::repeat(0).take(*size)).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn modes_empty_folders_links_and_long_names_come_back() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let long = "é".repeat(120);
        fs::write(from.path().join(&long), "#!/bin/sh").unwrap();
        let entry = |path: &str, mode, kind| Entry { path: path.into(), mode, kind };
        let entries = [
            entry("empty", 0o555, Kind::Folder),
            entry("link", 0, Kind::Link { target: long.clone().into() }),
            entry(&long, 0o750, Kind::File { bytes: 9 }),
        ];
        let archive = pack(from.path(), &entries).unwrap().unwrap();
        unpack(&archive, &sha256(&archive), to.path()).unwrap();

        let mode = |path| fs::metadata(to.path().join(path)).unwrap().permissions().mode() & 0o777;
        assert_eq!([mode("empty"), mode("link")], [0o755, 0o750]);
        assert_eq!(fs::read_link(to.path().join("link")).unwrap(), Path::new(&long));
        assert_eq!(fs::read_to_string(to.path().join("link")).unwrap(), "#!/bin/sh");
        let stream = io::copy(&mut GzDecoder::new(&archive[..]), &mut io::sink()).unwrap();
        assert_eq!(stream, unpacked_bytes(&entries));
    }

    #[test]
    fn nothing_is_written_outside_the_folder_or_without_bound() {
        use EntryType::{Fifo, Link, Regular, Symlink};
        for (entries, why) in [
            (&[(Regular, "../out", "", 1)][..], "outside"),
            (&[(Symlink, "up", "..", 0), (Regular, "up/out", "", 1)], "outside"),
            (&[(Link, "hard", "../kept", 0)], "no file, folder or link"),
            (&[(Fifo, "pipe", "", 0)], "no file, folder or link"),
            (&[(Regular, "zeros", "", MAX_UNPACKED)], "larger than 128 MiB"),
            (&[(Symlink, "link", "../kept", 0), (Regular, "link", "", 1), (Regular, "/out", "", 1)], ""),
        ] {
            let (parent, archive) = (tempfile::tempdir().unwrap(), raw(entries));
            fs::write(parent.path().join("kept"), "kept").unwrap();
            let error = unpack(&archive, &sha256(&archive), &parent.path().join("code")).err();
            let error = error.map(|error| format!("{error:#}")).unwrap_or_default();
            assert!(error.contains(why) && error.is_empty() == why.is_empty(), "{entries:?}: {error}");
            assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 2, "{entries:?}");
            assert_eq!(fs::read_to_string(parent.path().join("kept")).unwrap(), "kept");
        }
    }

    #[test]
    fn other_bytes_are_not_unpacked() {
        let (folder, archive) = (tempfile::tempdir().unwrap(), raw(&[(EntryType::Regular, "a", "", 1)]));
        assert!(unpack(&archive, &sha256(b"other"), folder.path()).is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
