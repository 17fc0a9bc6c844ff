# EXLA's names for what `Rexla.Buffer` does, so that code which uses them survives the rename.

defmodule Rexla.Typespec do
  @moduledoc false

  @enforce_keys [:type, :shape]
  defstruct @enforce_keys

  @type t :: %__MODULE__{type: Rexla.Buffer.type(), shape: tuple()}

  @spec tensor(Rexla.Buffer.type(), tuple()) :: t()
  def tensor(type, shape), do: %__MODULE__{type: type, shape: shape}

  @spec to_type(t(), Rexla.Buffer.type()) :: t()
  def to_type(%__MODULE__{shape: shape}, type), do: tensor(type, shape)

  @spec to_shape(t(), tuple()) :: t()
  def to_shape(%__MODULE__{type: type}, shape), do: tensor(type, shape)

  @spec token() :: no_return()
  def token, do: Rexla.Lacking.mlir!("Typespec.token/0")
end

defmodule Rexla.BinaryBuffer do
  @moduledoc false
  # `Rexla.Executable.run/3` takes bytes as they are.

  @spec from_binary(bitstring(), Rexla.Typespec.t()) :: bitstring()
  def from_binary(data, %Rexla.Typespec{}) when is_bitstring(data), do: data
end

defmodule Rexla.DeviceBuffer do
  @moduledoc false

  alias Rexla.{Buffer, Client, Packing, Remote, Typespec}

  @spec place_on_device(bitstring(), Typespec.t(), Client.t(), non_neg_integer()) :: Buffer.t()
  def place_on_device(data, %Typespec{type: type, shape: shape}, %Client{name: name}, device_id),
    do: Buffer.from_binary(data, type, shape, client: name, device_id: device_id)

  @spec copy_to_device(Buffer.t(), Client.t(), non_neg_integer()) :: Buffer.t()
  def copy_to_device(buffer, %Client{name: name}, device_id),
    do: Buffer.copy(buffer, client: name, device_id: device_id)

  @doc "Reads the elements in the first `bytes` on the device, or all if that is negative."
  @spec read(Buffer.t(), integer()) :: bitstring()
  def read(buffer, bytes \\ -1)
  def read(buffer, bytes) when bytes < 0, do: Remote.to_binary(buffer)

  def read(buffer, bytes),
    do: Remote.to_binary(buffer, limit: div(bytes, Packing.element_bytes(buffer.type)))

  @spec deallocate(Buffer.t()) :: :ok | :already_deallocated
  defdelegate deallocate(buffer), to: Remote
end
