//! Memory that another card or another process reaches: peer copies and IPC handles.
//!
//! An exported allocation moves into a memory file, which the importer opens through `/proc`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process;
use std::sync::{Arc, Weak};

use super::context::Context;
use super::cubin::hash;
use super::work::Work;
use super::{Handle, complain};
use crate::heap::{Allocation, Origin};
use crate::status::{Outcome, Status, require};

/// A `CUipcMemHandle`. It is passed by value, and so has only a byte's alignment.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [[u8; 8]; 8]);

/// An allocation of another process, and how often it has been opened.
pub struct Import {
    handle: IpcHandle,
    address: u64,
    opened: usize,
}

/// One end of a peer copy. The card that owns it does not wait for the copy before a free.
pub struct Remote {
    pub allocation: Weak<Allocation>,
    pub address: u64,
}

impl IpcHandle {
    fn new(fields: [u64; 4]) -> IpcHandle {
        let mut words = [[0; 8]; 8];
        words[..4].copy_from_slice(&fields.map(u64::to_le_bytes));
        words[4] = hash(words[..4].as_flattened()).to_le_bytes();
        IpcHandle(words)
    }

    /// The exporter's process, its file's descriptor and inode, and the size.
    fn fields(self) -> Outcome<[u64; 4]> {
        let fields = [0, 1, 2, 3].map(|index| u64::from_le_bytes(self.0[index]));
        require(IpcHandle::new(fields).0 == self.0, Status::INVALID_VALUE).map(|()| fields)
    }
}

impl Context {
    /// The allocation that holds `address`.
    pub fn allocation(&self, address: u64) -> Option<&Arc<Allocation>> {
        self.heap.before(address).filter(|allocation| allocation.span(address, 1).is_some())
    }

    pub fn remote(&self, address: u64, length: usize) -> Outcome<Remote> {
        let found = self.allocation(address).filter(|it| it.span(address, length).is_some());
        Ok(Remote { allocation: Arc::downgrade(found.ok_or(Status::INVALID_VALUE)?), address })
    }

    pub fn copy_between(&mut self, ends: &[Remote; 2], length: usize, stream: Handle) -> Outcome {
        let copy = |end: &Remote| Remote { allocation: end.allocation.clone(), ..*end };
        self.enqueue(stream, Work::Peer { target: copy(&ends[0]), source: copy(&ends[1]), length })
    }

    pub fn export(&self, address: u64) -> Outcome<IpcHandle> {
        let allocation = self.allocation(address).filter(|it| it.origin == Origin::Device);
        let allocation = allocation.ok_or(Status::INVALID_VALUE)?;
        if allocation.address != address {
            complain("cuIpcGetMemHandle needs an allocation's base; a card would drop the offset");
            return Err(Status::INVALID_VALUE);
        }
        let file = allocation.share().map_err(|_| Status::MAP_FAILED)?;
        let inode = file.metadata().map_err(|_| Status::MAP_FAILED)?.ino();
        Ok(IpcHandle::new([process::id().into(), file.as_raw_fd() as u64, inode, allocation.size]))
    }

    pub fn import(&mut self, handle: IpcHandle) -> Outcome<u64> {
        let [exporter, descriptor, inode, size] = handle.fields()?;
        require(exporter != u64::from(process::id()), Status::INVALID_CONTEXT)?;
        if let Some(import) = self.imports.iter_mut().find(|import| import.handle.0 == handle.0) {
            import.opened += 1;
            return Ok(import.address);
        }
        // After a free the descriptor may name some other file, which must not be opened.
        let path = format!("/proc/{exporter}/fd/{descriptor}");
        let is_ours = |file: std::fs::Metadata| (file.ino(), file.len()) == (inode, 2 * size);
        require(std::fs::metadata(&path).is_ok_and(is_ours), Status::INVALID_HANDLE)?;
        let file = File::options().read(true).write(true).open(path);
        let allocation = file.ok().and_then(|file| Allocation::import(&file, size));
        let address = self.heap.insert(allocation.ok_or(Status::MAP_FAILED)?);
        self.imports.push(Import { handle, address, opened: 1 });
        Ok(address)
    }

    pub fn close_import(&mut self, address: u64) -> Outcome {
        let index = self.imports.iter().position(|import| import.address == address);
        let index = index.ok_or(Status::INVALID_VALUE)?;
        if self.imports[index].opened == 1 {
            self.free(address, Origin::Imported)?;
        }
        self.imports[index].opened -= 1;
        self.imports.retain(|import| import.opened > 0);
        Ok(())
    }
}
