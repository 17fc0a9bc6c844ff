defmodule Rexla.CustomCall.CheckError do
  @moduledoc """
  Raised by `Rexla.CustomCall.Check.run!/3`.

    * `:entry` - the name of the kernel or the function
    * `:fault` - `:wrong_value`, `:unwritten`, `:write_before` or `:write_after`
    * `:position` - the coordinates of the first element at fault, or `nil` for a write outside
  """

  defexception [:message, :entry, :fault, :position]

  @type t :: %__MODULE__{
          message: String.t(),
          entry: String.t(),
          fault: :wrong_value | :unwritten | :write_before | :write_after,
          position: [non_neg_integer()] | nil
        }
end
