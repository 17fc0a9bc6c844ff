defmodule Rexla.CheckError do
  @moduledoc """
  Raised under the option `:checks`, by the first op that makes a NaN or an infinity or that uses an
  index out of range. See [Finding the first NaN](troubleshooting.md#finding-the-first-nan).

    * `:check` - `:nan` or `:bounds`
    * `:op` - the op's name, such as `:log`
    * `:operands` - the `{type, shape}` of each. Vectorized axes count as leading axes
    * `:layer` - the name of the Axon layer that the op is in, or `nil`
    * `:position` - the coordinates of the first element at fault: in the result for `:nan`, and in
      the indices or the list of starts for `:bounds`
    * `:value` - that element
  """

  defexception [:message, :check, :op, :operands, :layer, :position, :value]

  @type t :: %__MODULE__{
          message: String.t(),
          check: :nan | :bounds,
          op: atom(),
          operands: [Rexla.Executable.spec()],
          layer: String.t() | nil,
          position: [non_neg_integer()],
          value: number() | :nan | :infinity | :neg_infinity | Complex.t()
        }
end
