defmodule Rexla.Placement do
  @moduledoc false
  # Where an eager op runs, and which operands may be copied to the device of an op or a function.
  #
  # A tensor leaves its device unasked only if its client has `automatic_transfers`, or if it is a
  # scalar: Nx puts the numbers that it is given on the default backend, whatever they are used with.

  import Rexla.Remote, only: [is_remote: 1]
  alias Nx.Tensor, as: T
  alias Rexla.{Buffer, Client, Format, Packing, Remote, Run, Value}

  @doc "The client on which an op with these operands runs."
  @spec client_of([Value.tensor()]) :: Client.t()
  def client_of(tensors) do
    buffers = for %T{data: %{buffer: %Buffer{} = buffer}} <- tensors, do: buffer

    case Enum.min_by(buffers, &readiness_to_move/1, fn -> nil end) do
      nil -> Client.fetch!()
      buffer when not is_remote(buffer) -> buffer.client
      %{client: %{platform: :host}} -> Client.fetch!(client: :host)
      _ -> Client.fetch!()
    end
  end

  @doc "What the core takes for a tensor of any backend or node, to be copied wherever it is used."
  @spec source(Value.tensor()) :: Run.source()
  def source(%T{data: %{buffer: %Buffer{} = buffer}}) when not is_remote(buffer),
    do: Buffer.stored(buffer).ref

  def source(%T{data: %{buffer: %Buffer{} = buffer}}),
    do: Packing.to_device(Remote.to_binary(buffer), {buffer.type, buffer.shape})

  def source(%T{} = tensor), do: Packing.to_device(Nx.to_binary(tensor), Value.spec(tensor))

  @doc "As `source/1`, for an operand of work on `client`. Raises if it must not move there."
  @spec operand(Value.tensor(), Client.t()) :: Run.source()
  def operand(%T{data: %{buffer: %Buffer{client: client, ref: ref, deferred: nil}}}, client),
    do: ref

  def operand(tensor, client) do
    admit!(tensor, client)
    source(tensor)
  end

  @doc "Raises if the tensor must not move to `client`."
  @spec admit!(Value.tensor(), Client.t()) :: :ok
  def admit!(%T{data: %{buffer: %Buffer{client: home} = buffer}} = tensor, client)
      when home.ref != client.ref and not is_remote(buffer) do
    if home.automatic_transfers or buffer.shape == {},
      do: :ok,
      else: refuse!(tensor, home, client)
  end

  def admit!(_tensor, _client), do: :ok

  @doc "Whether the tensor is in the memory of `client`."
  @spec on?(Value.tensor(), Client.t()) :: boolean()
  def on?(tensor, %Client{ref: ref}),
    do: match?(%T{data: %{buffer: %Buffer{client: %{ref: ^ref}}}}, tensor)

  defp readiness_to_move(%Buffer{client: client} = buffer),
    do:
      {is_remote(buffer), client.automatic_transfers, client.platform == :host,
       buffer.shape == {}}

  @spec refuse!(Value.tensor(), Client.t(), Client.t()) :: no_return()
  defp refuse!(tensor, home, client) do
    backend = inspect({Rexla.Backend, client: client.name, device_id: client.device_id})

    raise ArgumentError, """
    a computation on #{Format.client(client)} was given a #{Value.describe(tensor)} tensor that is on \
    #{Format.client(home)}. Move it there first:

        Nx.backend_transfer(tensor, #{backend})

    If an Nx function made it on the default backend, make the call inside \
    Nx.with_default_backend/2. Tensors on the host move by themselves, and so do those of a \
    client that is configured with automatic_transfers: true\
    """
  end
end
