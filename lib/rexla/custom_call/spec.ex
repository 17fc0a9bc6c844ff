defmodule Rexla.CustomCall.Spec do
  @moduledoc """
  The code that a `Rexla.CustomCall` implementation names, and how to call it.

  Give `:entry`, the name of the kernel or the function, and one of these:

    * `:ptx` or `:cubin` - for CUDA: the code itself, or `{:file, path}`
    * `:library` - for the host: the path of a shared library

  On CUDA:

    * `:grid` - the number of blocks, or a tuple of up to three
    * `:block` - the number of threads in each, or a tuple of up to three
    * `:shared_bytes` - dynamic shared memory for each block, up to all that the card has

  On both:

    * `:parameters` - what the code takes after the addresses of the operands and then of the results.
      If it has an `:operand` or a `:result`, it is the whole list instead. See `t:parameter/0`
    * `:zeroed` - the positions of the results that start as zeros. The others start undefined
    * `:operand_element_types` - a type for each operand to be converted to, or `:default`

  `:call_target_name` and `:attributes` exist so that code written for EXLA compiles. Rexla cannot call
  a handler of XLA's.
  """

  defstruct [
    :ptx,
    :cubin,
    :library,
    :entry,
    :grid,
    :block,
    :call_target_name,
    shared_bytes: 0,
    parameters: [],
    zeroed: [],
    operand_element_types: :default,
    attributes: []
  ]

  @typedoc """
  One parameter of the code.

    * `{type, number}` - a scalar, such as `s32: 1024` or `f32: 0.5`
    * `{:bytes, binary}` - any other value, such as a struct
    * `{:scratch, bytes}` - the address of memory for this call alone, whose contents are undefined
    * `{:zeros, bytes}` - the same, filled with zeros. On CUDA 0 bytes of either give a null pointer
    * `{:operand, position}` and `{:result, position}` - that tensor's address
  """
  @type parameter ::
          {Nx.Type.t() | Nx.Type.short_t(), number()}
          | {:bytes, binary()}
          | {:scratch | :zeros | :operand | :result, non_neg_integer()}

  @typedoc "One number, or those along x, y and z."
  @type extents :: pos_integer() | tuple()

  @typedoc "The code itself, or the file that has it."
  @type code :: binary() | {:file, Path.t()}

  @typedoc "The fields are described above."
  @type t :: %__MODULE__{
          ptx: code() | nil,
          cubin: code() | nil,
          library: Path.t() | nil,
          entry: String.t() | nil,
          grid: extents() | nil,
          block: extents() | nil,
          shared_bytes: non_neg_integer(),
          parameters: [parameter()],
          zeroed: [non_neg_integer()],
          operand_element_types: :default | [Nx.Type.t() | Nx.Type.short_t()],
          call_target_name: String.t() | nil,
          attributes: list()
        }
end
