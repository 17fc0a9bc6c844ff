defmodule Rexla.Error do
  @moduledoc """
  A failure of a device or of Rexla. Wrong arguments raise `ArgumentError` instead, and a full
  device `Rexla.OutOfMemoryError`.

  `:reason` is one of:

    * `:unavailable` - the platform that was asked for is not usable here
    * `:device` - the device or its driver failed
    * `:remote` - a tensor's home node cannot be reached, or no longer has it
    * `:panic` - a bug in Rexla's native code
  """

  defexception [:reason, :message]

  @type t :: %__MODULE__{reason: :unavailable | :device | :remote | :panic, message: String.t()}
end
