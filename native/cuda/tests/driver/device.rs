//! The order of work, and the lifetimes of memory and modules.

use std::sync::Arc;

use rexla_cuda::Driver;
use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_runtime::{Address, Device, Error};

use crate::open;

/// Copies `count` bytes that lie `stride` apart to the start of another buffer.
pub fn gather_bytes(count: i64, stride: i64) -> Arc<Kernel> {
    let at = Index::axis(0, count);
    let buffer = |elements, written| Buffer { dtype: DType::U8, elements, written };
    let load = Scalar::Load { buffer: 0, index: at.clone() * stride, bounds: Vec::new() };
    Arc::new(Kernel {
        skeleton: Skeleton::Map,
        axes: vec![Axis { extent: count, role: Role::Outer }],
        buffers: vec![buffer((count - 1) * stride + 1, false), buffer(count, true)],
        values: vec![Value { dtype: DType::U8, scalar: load }],
        stores: vec![Store { buffer: 1, index: at, value: ValueId(0) }],
    })
}

/// Memory that checks the ranges it is asked for, and is given back when dropped.
pub struct Region<'a> {
    device: &'a dyn Device,
    pub address: Address,
    bytes: usize,
}

impl<'a> Region<'a> {
    pub fn new(device: &'a dyn Device, bytes: usize) -> Option<Self> {
        Some(Self { device, address: device.reserve(bytes as u64).unwrap()?, bytes })
    }

    pub fn write(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.bytes);
        // SAFETY: the range is inside the region, which one thread uses.
        unsafe { self.device.write(self.address + offset as u64, data) }.unwrap();
    }

    pub fn read(&self) -> Vec<u8> {
        let mut data = vec![0; self.bytes];
        // SAFETY: the range is the region, which each test writes first.
        unsafe { self.device.read(self.address, &mut data) }.unwrap();
        data
    }

    /// Queues [`gather_bytes`] into all of `self`, and drops the program at once.
    pub fn gather(&self, from: &Region, stride: usize) {
        assert!((self.bytes - 1) * stride < from.bytes);
        let programs = self
            .device
            .load(&[gather_bytes(self.bytes as i64, stride as i64)], &rexla_runtime::CodeCache::Off)
            .unwrap();
        // SAFETY: both regions have the sizes that the kernel declares.
        unsafe { programs[0].launch(&[from.address, self.address]) }.unwrap();
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        // SAFETY: the region came from `reserve`, and this was its only handle.
        unsafe { self.device.release(self.address, self.bytes as u64) };
    }
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

#[test]
fn a_write_takes_its_data_at_once_however_many_are_queued() {
    let device = open();
    // The small ones go round the staging ring several times, and the large ones bypass it.
    for (bytes, writes) in [(100_003, 150), (3_000_001, 3)] {
        let (region, data) =
            (Region::new(&device, bytes * writes).unwrap(), noise(1, bytes * writes));
        let mut reused = vec![0; bytes];
        for (at, part) in data.chunks(bytes).enumerate() {
            reused.copy_from_slice(part);
            region.write(at * bytes, &reused);
        }
        reused.fill(0);
        assert!(region.read() == data);
    }
}

#[test]
fn work_runs_in_the_order_of_the_calls_across_threads() {
    let device = open();
    let [a, b, c] = [(); 3].map(|()| Region::new(&device, 1001).unwrap());
    // SAFETY: the regions are distinct and equally long, and `b` is written before this runs.
    let copy = || unsafe { device.copy(b.address, c.address, 1001) }.unwrap();
    let steps: [&(dyn Fn() + Sync); 5] = [
        &|| a.write(0, &noise(1, 1001)),
        &|| b.gather(&a, 1),
        &|| a.write(0, &noise(2, 1001)),
        &copy,
        &|| b.gather(&a, 1),
    ];
    for step in steps {
        std::thread::scope(|scope| drop(scope.spawn(step)));
    }
    assert_eq!((c.read(), b.read()), (noise(1, 1001), noise(2, 1001)));
}

#[test]
fn a_launch_outlives_its_program_and_its_device() {
    let device = open();
    let (from, to) = (Region::new(&device, 300).unwrap(), Region::new(&device, 100).unwrap());
    from.write(0, &noise(3, 300));
    let other = open();
    let programs = other.load(&[gather_bytes(100, 3)], &rexla_runtime::CodeCache::Off).unwrap();
    drop(other);
    // SAFETY: both regions have the sizes that the kernel declares.
    unsafe { programs[0].launch(&[from.address, to.address]) }.unwrap();
    drop(programs);
    device.load(&[], &rexla_runtime::CodeCache::Off).unwrap();
    assert_eq!(to.read(), noise(3, 300).into_iter().step_by(3).collect::<Vec<_>>());
}

#[test]
fn an_index_may_pass_two_to_the_thirty_first() {
    let device = open();
    let stride = (1 << 30) + 5;
    let Some(from) = Region::new(&device, 2 * stride + 1) else {
        crate::harness::skip("2 GiB of free memory on the card");
    };
    (0..3).for_each(|at| from.write(at * stride, &[at as u8 + 7]));
    let to = Region::new(&device, 3).unwrap();
    to.gather(&from, stride);
    assert_eq!(to.read(), [7, 8, 9]);
}

#[test]
fn what_cannot_be_done_is_refused_and_does_no_harm() {
    let device = open();
    assert_eq!(device.reserve(device.total_memory() * 4), Ok(None));

    let driver = Driver::load().unwrap();
    let absent = rexla_cuda::CudaDevice::open(&driver, driver.device_count());
    assert!(matches!(absent, Err(Error::Invalid(text)) if text.contains("no CUDA device")));

    let invalid =
        Arc::new(Kernel { skeleton: Skeleton::Rows, ..Kernel::clone(&gather_bytes(2, 1)) });
    let loaded = device
        .load(&[gather_bytes(2, 1), invalid, gather_bytes(2, 2)], &rexla_runtime::CodeCache::Off);
    assert!(matches!(loaded, Err(Error::Invalid(text)) if text.contains("invalid kernel")));

    let huge = device.load(&[gather_bytes(1 << 47, 1)], &rexla_runtime::CodeCache::Off).unwrap();
    // SAFETY: a grid this large never reaches the driver.
    let launched = unsafe { huge[0].launch(&[0, 0]) };
    assert!(matches!(launched, Err(Error::Invalid(text)) if text.contains("too large")));
    device.synchronize().unwrap();
}
