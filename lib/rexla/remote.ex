defmodule Rexla.Remote do
  @moduledoc false
  # Buffers and clients that another node sent. Their references mean something only on that node,
  # and do not keep anything alive there, so it is asked each time and may have collected them.

  alias Rexla.{Buffer, Client}

  @doc "Whether a buffer, a client or an executable belongs to another node."
  defguard is_remote(handle) when node(handle.ref) != node()

  @spec to_binary(Buffer.t(), keyword()) :: bitstring()
  def to_binary(buffer, opts \\ [])
  def to_binary(buffer, opts) when not is_remote(buffer), do: Buffer.to_binary(buffer, opts)

  def to_binary(buffer, opts) do
    with {:refused, cause} <- ask(buffer, :to_binary, [opts]) do
      fail!(
        buffer,
        "no longer has it (#{cause}). A node keeps a tensor only while one of its own processes " <>
          "holds it. To send the data itself, call Nx.backend_copy/1 before sending; in a " <>
          "serving, use Nx.Serving.distributed_postprocessing/2"
      )
    end
  end

  @spec deallocate(Buffer.t()) :: :ok | :already_deallocated
  def deallocate(buffer) when not is_remote(buffer), do: Buffer.deallocate(buffer)

  def deallocate(buffer),
    do: with({:refused, _} <- ask(buffer, :deallocate, []), do: :already_deallocated)

  @doc "As `Rexla.Client.fetch!/1`, where another node's client stands for its namesake here."
  @spec client!(keyword()) :: Client.t()
  def client!(opts) do
    case opts[:client] do
      %Client{} = client when is_remote(client) ->
        Client.fetch!(client: client.name, device_id: client.device_id)

      _ ->
        Client.fetch!(opts)
    end
  end

  defp ask(buffer, function, args) do
    :erpc.call(node(buffer.ref), Buffer, function, [buffer | args])
  catch
    :error, {:erpc, reason} ->
      fail!(buffer, "cannot be reached (#{inspect(reason)})")

    :error, {:exception, reason, stacktrace} ->
      case Exception.normalize(:error, reason, stacktrace) do
        %ArgumentError{message: message} -> {:refused, message}
        other -> reraise other, stacktrace
      end
  end

  @spec fail!(Buffer.t(), String.t()) :: no_return()
  defp fail!(buffer, what) do
    raise Rexla.Error,
      reason: :remote,
      message: "a tensor was made on the node #{node(buffer.ref)}, which #{what}"
  end
end
