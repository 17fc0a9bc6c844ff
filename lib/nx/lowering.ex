defmodule Rexla.Lowering do
  @moduledoc false
  # The one lowering of each Nx op, for the eager backend and the compiler alike.
  #
  # The arguments are those of the `Nx.Backend` callback after `out`, with a `Rexla.Value` for each
  # tensor. Nx neither casts nor broadcasts them. Every statement declares its type, so Rust
  # refuses a lowering that disagrees with Nx about a result.

  alias Rexla.Lowering.{Contraction, Elementwise, Movement}
  alias Rexla.Value

  @modules for module <- [Elementwise, Movement, Contraction],
               op <- module.ops(),
               into: %{},
               do: {op, module}

  @spec lower(atom(), [term()], Value.spec(), keyword()) :: Value.t()
  def lower(op, args, out, opts) do
    ensure_supported!(op, nil)
    @modules[op].lower(op, args, out, opts)
  end

  @doc "Raises if `op` has no lowering. `block` is the `Nx.Block` whose body needs it, if any."
  @spec ensure_supported!(atom(), module() | nil) :: :ok
  def ensure_supported!(op, _block) when is_map_key(@modules, op), do: :ok
  def ensure_supported!(op, block), do: unsupported!(op, block)

  @spec unsupported!(atom(), module() | nil) :: no_return()
  def unsupported!(op, block) do
    user = if block, do: ", which #{inspect(block)} needs", else: ""
    raise ArgumentError, "Rexla does not support Nx.#{op} yet#{user}"
  end
end
