defmodule Rexla.Error do
  @moduledoc """
  A failure of a device or of Rexla. Wrong arguments raise `ArgumentError` instead, and a full
  device `Rexla.OutOfMemoryError`.

  `:reason` is one of:

    * `:unavailable` - CUDA was asked for, and there is no usable GPU
    * `:device` - the device or its driver failed
    * `:panic` - a bug in Rexla's native code
  """

  defexception [:reason, :message]

  @type t :: %__MODULE__{reason: :unavailable | :device | :panic, message: String.t()}
end
