//! The interpreter's memory, in which a byte that was never written cannot be read.

use rexla_runtime::{ALIGNMENT, Address};

const LARGEST_REGION: u64 = 1 << 28;

#[derive(Default)]
pub(super) struct Memory {
    /// In the order of their addresses.
    regions: Vec<(Address, Vec<Option<u8>>)>,
    /// Addresses are never used again, so a stale one is always refused.
    end: Address,
}

impl Memory {
    pub fn reserve(&mut self, bytes: u64) -> Option<Address> {
        (bytes <= LARGEST_REGION).then(|| {
            let start = self.end.next_multiple_of(ALIGNMENT) + ALIGNMENT;
            self.regions.push((start, vec![None; bytes as usize]));
            self.end = start + bytes;
            start
        })
    }

    pub fn release(&mut self, start: Address, bytes: u64) {
        let found = self.regions.binary_search_by_key(&start, |region| region.0).ok();
        let released = found.map(|at| self.regions.remove(at).1.len() as u64);
        assert_eq!(released, Some(bytes), "the region at {start:#x} was not reserved so");
    }

    /// The `count` bytes at `address`, which must lie in one region.
    pub fn bytes(&mut self, address: Address, count: usize) -> Result<&mut [Option<u8>], String> {
        let after = self.regions.partition_point(|region| region.0 <= address);
        self.regions[..after]
            .last_mut()
            .and_then(|(start, bytes)| {
                bytes.get_mut((address - *start) as usize..)?.get_mut(..count)
            })
            .ok_or_else(|| format!("{count} bytes at {address:#x} are not in one region"))
    }

    pub fn read(&mut self, from: Address, data: &mut [u8]) -> Result<(), String> {
        for (byte, found) in self.bytes(from, data.len())?.iter().zip(data) {
            *found = byte.ok_or("a byte is read before it is written")?;
        }
        Ok(())
    }

    pub fn write(&mut self, to: Address, data: &[u8]) -> Result<(), String> {
        self.bytes(to, data.len())?.iter_mut().zip(data).for_each(|(byte, new)| *byte = Some(*new));
        Ok(())
    }
}
