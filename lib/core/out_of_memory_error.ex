defmodule Rexla.OutOfMemoryError do
  @moduledoc """
  The device has no room for a buffer. Smaller work can go on.

  The fields hold the bytes that were `:requested`, those `:in_use`, and those `:reserved` from
  the system.
  """

  defexception [:message, :requested, :in_use, :reserved]

  @type t :: %__MODULE__{
          message: String.t(),
          requested: pos_integer(),
          in_use: non_neg_integer(),
          reserved: non_neg_integer()
        }
end
