//! Float and complex tensors of any precision, seen as `c128`.

use num_complex::{Complex32, Complex64};
use rexla_ir::DType;

use crate::Tensor;

pub const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::C64, DType::C128];

pub fn epsilon(dtype: DType) -> f64 {
    if dtype.real() == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON }
}

pub fn random(rng: &mut fastrand::Rng, count: usize) -> Vec<Complex64> {
    (0..count).map(|_| Complex64::new(2.0 * rng.f64() - 1.0, 2.0 * rng.f64() - 1.0)).collect()
}

impl Tensor {
    /// A real type takes the real parts.
    pub fn rounded(dtype: DType, dims: &[usize], numbers: &[Complex64]) -> Self {
        let each = 1 + usize::from(dtype.is_complex());
        let parts = numbers.iter().flat_map(|z| [z.re, z.im].into_iter().take(each));
        match dtype.real() {
            DType::F32 => Self::new(dtype, dims, &parts.map(|x| x as f32).collect::<Vec<_>>()),
            _ => Self::new(dtype, dims, &parts.collect::<Vec<_>>()),
        }
    }

    pub fn numbers(&self) -> Vec<Complex64> {
        let widen = |z: &Complex32| Complex64::new(z.re.into(), z.im.into());
        match self.ty.dtype {
            DType::S32 => self.data::<i32>().iter().map(|&x| f64::from(x).into()).collect(),
            DType::F32 => self.data::<f32>().iter().map(|&x| f64::from(x).into()).collect(),
            DType::F64 => self.data::<f64>().iter().map(Complex64::from).collect(),
            DType::C64 => self.data().iter().map(widen).collect(),
            _ => self.data().to_vec(),
        }
    }
}
