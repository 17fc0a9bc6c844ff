defmodule Rexla.Error do
  @moduledoc """
  A failure that is not the fault of the caller's arguments, which raise `ArgumentError`.

  `:reason` is one of:

    * `:out_of_memory` - the device has no room. `:details` holds the bytes that were
      `:requested`, `:in_use` and `:reserved`
    * `:unavailable` - CUDA was asked for, and there is no usable GPU
    * `:device` - the device or its driver failed
    * `:panic` - a bug in Rexla's native code
  """

  defexception [:reason, :message, details: %{}]

  @type t :: %__MODULE__{
          reason: :out_of_memory | :unavailable | :device | :panic,
          message: String.t(),
          details: map()
        }
end
