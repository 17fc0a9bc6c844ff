defmodule Rexla.Backend.Printing do
  @moduledoc false
  # What `inspect` shows of a tensor: its device, and no more elements than are printed.

  import Rexla.Remote, only: [is_remote: 1]
  alias Nx.Tensor, as: T
  alias Rexla.{Format, Remote, Value}

  @spec document(Value.tensor(), Inspect.Opts.t()) :: Inspect.Algebra.t()
  def document(tensor, opts) do
    if Application.get_env(:rexla, :add_backend_on_inspect, true),
      do: Inspect.Algebra.line(signature(tensor.data.buffer), contents(tensor, opts)),
      else: contents(tensor, opts)
  end

  # A tensor that is gone must still print, above all in the report of the error that it caused.
  defp contents(tensor, opts) do
    limit = if opts.limit == :infinity, do: Nx.size(tensor), else: opts.limit + 1
    format(tensor, Remote.to_binary(tensor.data.buffer, limit: limit), opts)
  rescue
    error in [ArgumentError, Rexla.Error] -> "(unreadable: #{error.message})"
  end

  defp signature(%{client: client} = buffer) when is_remote(buffer),
    do: "Rexla.Backend<#{Format.client(client)}, #{node(buffer.ref)}>"

  defp signature(buffer), do: "Rexla.Backend<#{Format.client(buffer.client)}>"

  # Nx formats only integers that fill whole bytes.
  defp format(%T{type: {kind, bits}} = tensor, data, opts) when bits < 8 do
    bytes =
      if kind == :s,
        do: for(<<element::signed-size(^bits) <- data>>, into: <<>>, do: <<element>>),
        else: for(<<element::size(^bits) <- data>>, into: <<>>, do: <<element>>)

    format(%{tensor | type: {kind, 8}}, bytes, opts)
  end

  defp format(tensor, data, opts), do: Nx.Backend.inspect(tensor, data, opts)
end
