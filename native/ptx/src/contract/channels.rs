//! Transposes the buffers of a convolution whose channels are not last, ahead of the product.
//!
//! With channels first, a window shifts each row of the image off its alignment, so no vector can be
//! copied. With the contracted channels last, any shift keeps them whole. The transposed copy is as
//! large as the buffer, and not as the product's operand, which repeats it for each point of a window.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{Bound, DType, Index, Kernel};

use super::Product;

/// Has each operand read its longest contracted axis contiguously, from working memory if need be.
/// Returns the kernel and the maps that fill that memory, or `None` unless both are plain loads that
/// can be transposed so.
pub fn last(kernel: &Kernel, element: DType) -> Option<(Kernel, Vec<Kernel>)> {
    let axis = kernel.axes_with(Role::Inner).iter().max_by_key(|&at| kernel.axes[at].extent)?;
    let channels = kernel.axes[axis].extent;
    let (mut kernel, mut maps) = (kernel.clone(), Vec::new());
    for side in 0..2 {
        let source = Product::new(&kernel, 1).source(side, element);
        let (value, (from, index, bounds)) = (source.value, source.load()?);
        let plane = Kernel::stride(index, axis, &kernel.dependence()).filter(|&it| it > 0)?;
        if plane == 1 {
            continue;
        }
        let Buffer { dtype, elements, .. } = kernel.buffers[from];
        let channel = Index::axis(axis, channels);
        let [image, pixel] = locate(&(index.clone() + channel.clone() * -plane), channels * plane);
        if elements % (channels * plane) != 0 || !is_inside(&pixel, plane, bounds) {
            return None;
        }
        let (buffer, bounds) = (kernel.buffers.len(), bounds.to_vec());
        let index = image + pixel * channels + channel;
        kernel.values[value.index()].scalar = Scalar::Load { buffer, index, bounds };
        kernel.buffers.push(Buffer { dtype, elements, written: false });
        maps.push(transpose(&kernel.buffers, from, channels, plane));
    }
    Some((kernel, maps))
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
        recurrence: None,
        axes,
        buffers,
        values: vec![Value {
            dtype,
            scalar: Scalar::Load { buffer: from, index: read, bounds: Vec::new() },
        }],
        stores: vec![Store { buffer: to, index, value: ValueId(0) }],
    }
}
