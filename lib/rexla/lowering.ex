defmodule Rexla.Lowering do
  @moduledoc false
  # The one lowering of each Nx op, for the eager backend and the compiler alike.
  #
  # The arguments are those of the `Nx.Backend` callback after `out`, with a `Rexla.Value` for each
  # tensor. Nx neither casts nor broadcasts them. Every statement declares its type, so Rust
  # refuses a lowering that disagrees with Nx about a result.

  alias Rexla.Lowering.{Contraction, Elementwise, General, Movement}
  alias Rexla.Value

  @modules for module <- [Elementwise, Movement, Contraction, General],
               op <- module.ops(),
               into: %{},
               do: {op, module}

  @spec lower(atom(), [term()], Value.spec(), keyword()) :: Value.t()
  def lower(op, args, out, opts) do
    case @modules do
      %{^op => module} -> module.lower(op, args, out, opts)
      %{} -> unsupported!(op)
    end
  end

  @spec unsupported!(atom()) :: no_return()
  defp unsupported!(op), do: raise(ArgumentError, "Rexla does not support Nx.#{op} yet")
end
