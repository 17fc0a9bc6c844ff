//! Random steps that run a routine, each on a value that is reworked into its plain form.

use rexla_ir::{BinaryOp, CompareOp, DType, NodeId, Op, Routine, TensorType};

use super::generator::{Generator, VALID};

impl Generator<'_> {
    pub fn routine(&mut self, a: NodeId) -> NodeId {
        let a = if self.ty(a).rank() == 0 { self.reshape(a, &[1]) } else { a };
        match self.dice.rng.u8(..16) {
            0..4 => self.argsort(a),
            4..9 => self.scan(a),
            9..13 => self.scatter(a),
            13 => self.solve(a),
            _ => self.transform(a),
        }
    }

    /// Converted values have many equal keys, and the bits of floats have few.
    fn argsort(&mut self, a: NodeId) -> NodeId {
        let (ty, dtype) = (self.ty(a), self.dice.pick(&[DType::U32, DType::U64]));
        let keys = match ty.dtype.bits() == dtype.bits() && !ty.dtype.is_complex() {
            true if self.dice.chance(30) => self.add(Op::Bitcast(dtype), &[a]),
            _ => self.convert(a, dtype),
        };
        let length = ty.dims[ty.rank() - 1];
        let counts = [length, length, 1, self.dice.rng.i64(1..=length)];
        let count = self.dice.pick(&counts);
        self.add(Op::Routine(Routine::Argsort { count }), &[keys])
    }

    fn scan(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let wide = self.convert(a, ty.dtype.accumulator());
        let (op, terms) = self.reduction(wide);
        let axis = self.dice.rng.usize(..ty.rank());
        let scanned = self.add(Op::Routine(Routine::Scan { op, axis }), &[terms]);
        self.convert(scanned, ty.dtype)
    }

    /// Often the operand is used again afterwards, or is its own updates.
    fn scatter(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let add = !ty.dtype.is_complex() && self.dice.chance(50);
        let dtype = if add { ty.dtype.accumulator() } else { ty.dtype };
        let rows = ty.dims[..self.dice.rng.usize(1..=ty.rank())].iter().product();
        let (width, small) = (ty.elements() / rows, add && self.dice.chance(85));
        let wide = self.convert(a, dtype);
        let wide = if small { self.tame(wide) } else { wide };
        let target = self.reshape(wide, &[rows, width]);
        let updates = if self.dice.chance(15) {
            target
        } else {
            let count = self.dice.extents(1, (self.dice.limit / width).max(1))[0];
            self.operand(&TensorType::new(dtype, &[count, width]), small)
        };
        let positions = self.indices(&self.ty(updates).dims[..1], rows - 1);
        let positions = self.convert(positions, DType::S64);
        let mut result =
            self.add(Op::Routine(Routine::Scatter { add }), &[target, positions, updates]);
        if self.dice.chance(25) {
            result = self.binary(BinaryOp::Subtract, result, target);
        }
        let result = self.reshape(result, &ty.dims);
        self.convert(result, ty.dtype)
    }

    /// Small integers, with a power of two along the diagonal, so that nothing rounds.
    fn solve(&mut self, a: NodeId) -> NodeId {
        let dtype = self.dice.pick(&[DType::F32, DType::F64]);
        let [batch, n, m] = [3, 6, 5].map(|most| self.dice.rng.i64(1..=most));
        let right = self.fit(a, &TensorType::new(dtype, &[batch, n, m]));
        let right = self.tame(right);
        let matrix = self.operand(&TensorType::new(dtype, &[batch, n, n]), true);
        let positions =
            [1, 2].map(|axis| self.builder.positions(&[batch, n, n], axis).expect(VALID));
        let is_diagonal = self.add(Op::Compare(CompareOp::Equal), &positions);
        let pivot = self.dice.pick(&[1.0, -1.0, 2.0]);
        let pivots = self.splat(matrix, pivot);
        let matrix = self.add(Op::Select, &[is_diagonal, pivots, matrix]);
        let lower = self.dice.chance(50);
        self.add(Op::Routine(Routine::TriangularSolve { lower }), &[matrix, right])
    }

    /// A transform is known only as a range, so it mostly becomes an output and feeds nothing.
    fn transform(&mut self, a: NodeId) -> NodeId {
        let dtype = self.dice.pick(&[DType::F32, DType::F64, DType::C64, DType::C128]);
        let length = self.dice.extents(1, self.dice.limit.min(257))[0];
        let rows = self.dice.pick(&[1, 2, 3, 9]);
        let signal = self.fit(a, &TensorType::new(dtype, &[rows, length]));
        let (signal, inverse) = (self.tame(signal), self.dice.chance(50));
        let spectrum = self.add(Op::Routine(Routine::Fft { inverse }), &[signal]);
        self.pool.push(spectrum);
        a
    }
}
