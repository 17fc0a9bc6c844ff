defmodule Rexla.OutOfMemoryError do
  @moduledoc """
  There is no room for a buffer, even after dead ones were collected. Smaller work can go on.

  The fields are in bytes:

    * `:requested` - what was asked for, or 0 if a GPU's driver needed the room for a kernel
    * `:in_use` - what live buffers take up
    * `:reserved` - what Rexla holds from the system, in use or not
    * `:free` - the unused part of that, and what the system could still give
    * `:largest_free_block` - the most that one buffer could have had

  If it was a binary that found no room, they describe the machine's memory as a whole.
  """

  defexception [:message, :requested, :in_use, :reserved, :free, :largest_free_block]

  @type t :: %__MODULE__{
          message: String.t(),
          requested: non_neg_integer(),
          in_use: non_neg_integer(),
          reserved: non_neg_integer(),
          free: non_neg_integer(),
          largest_free_block: non_neg_integer()
        }
end
