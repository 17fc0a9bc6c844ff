//! Transposes the buffers of a convolution from NCHW to NHWC, ahead of its GEMM.
//!
//! With channels first, a window shifts each row of the image off its alignment, so no vector can be
//! copied. With the contracted channels last, any shift keeps them whole. The transposed copy is as
//! large as the buffer, and not as the im2col matrix, which repeats it for each tap of a window.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{Bound, Index, Kernel};

use crate::edit::{add_buffer, load};
use crate::{Gemm, Operand, Staged};

impl Gemm<'_> {
    /// Has each operand read its longest contracted axis contiguously, from scratch memory if need
    /// be. `None` unless both are loads that can be transposed so.
    pub fn with_channels_last(&self) -> Option<Staged> {
        let (original, dependence) = (self.kernel, self.kernel.dependence());
        let axis =
            original.axes_with(Role::Inner).iter().max_by_key(|&at| original.axes[at].extent)?;
        let channels = original.axes[axis].extent;
        let (mut kernel, mut before) = (original.clone(), Vec::new());
        for operand in self.operands {
            let Operand { load, dtype, buffer: from, elements, index, bounds, .. } =
                Operand::of(original, operand)?;
            let plane = Kernel::stride(index, axis, &dependence).filter(|&it| it > 0)?;
            if plane == 1 {
                continue;
            }
            let channel = Index::axis(axis, channels);
            let [image, pixel] =
                locate(&(index.clone() + channel.clone() * -plane), channels * plane);
            if elements % (channels * plane) != 0 || !is_inside(&pixel, plane, bounds) {
                return None;
            }
            let (buffer, bounds) = (add_buffer(&mut kernel, dtype, elements), bounds.to_vec());
            let index = image + pixel * channels + channel;
            kernel.values[load.index()].scalar = Scalar::Load { buffer, index, bounds };
            before.push(transpose(&kernel.buffers, from, channels, plane));
        }
        Some(Staged { before, kernel })
    }
}

/// The terms of `index` that step by whole images of `size` elements, and the rest.
fn locate(index: &Index, size: i64) -> [Index; 2] {
    let whole = index.terms().iter().filter(|(_, scale)| scale % size == 0);
    let image =
        whole.fold(Index::default(), |sum, (atom, scale)| sum + Index::from(atom.clone()) * *scale);
    [image.clone(), index.clone() + image * -1]
}

/// Whether `pixel` is in `0..plane` wherever the bounds hold. Any multiple of a bounded index can be
/// taken out and replaced by its range; the one that cancels a term is the one that helps.
fn is_inside(pixel: &Index, plane: i64, bounds: &[Bound]) -> bool {
    let (mut rest, mut least, mut greatest) = (pixel.clone(), 0, 0);
    for Bound { index, limit } in bounds {
        let multiple = index.terms().first().and_then(|(atom, scale)| {
            rest.terms().iter().find(|term| term.0 == *atom).map(|term| term.1 / scale)
        });
        let multiple = multiple.unwrap_or(0);
        rest = rest + index.clone() * -multiple;
        least += (multiple * (limit - 1)).min(0);
        greatest += (multiple * (limit - 1)).max(0);
    }
    rest.range().0 + least >= 0 && rest.range().1 + greatest < plane
}

/// The map that copies buffer `from` to the last one, with the channels and the plane exchanged.
fn transpose(buffers: &[Buffer], from: usize, channels: i64, plane: i64) -> Kernel {
    let (mut buffers, to) = (buffers.to_vec(), buffers.len() - 1);
    buffers[to].written = true;
    let Buffer { dtype, elements, .. } = buffers[to];
    let (images, mut axes) = (elements / (channels * plane), Vec::new());
    let [image, pixel, channel] = [images, plane, channels].map(|extent| {
        let position = Index::axis(axes.len(), extent);
        axes.extend((extent > 1).then_some(Axis { extent, role: Role::Outer }));
        position
    });
    let read = (image.clone() * channels + channel.clone()) * plane + pixel.clone();
    let index = (image * plane + pixel) * channels + channel;
    Kernel {
        skeleton: Skeleton::Map,
        axes,
        buffers,
        values: vec![Value { dtype, scalar: load(from, read) }],
        stores: vec![Store { buffer: to, index, value: ValueId(0) }],
    }
}
