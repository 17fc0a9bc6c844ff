defmodule Rexla.Checks do
  @moduledoc false
  # The option `:checks`. Eager ops take it from the default backend, and compiled functions from
  # their own options or else from there.
  #
  # Asking Nx for the default backend would slow every op. So nothing asks until a backend has been
  # given the option once, which a persistent term remembers.

  alias Rexla.{Backend, Options, Value}
  alias Rexla.Checks.Eager

  @type t :: [:bounds | :nan]

  @doc "Checks the option among a backend's, and starts looking for it."
  @spec init(keyword()) :: :ok
  def init(opts) do
    if parse!(opts[:checks]) == [], do: :ok, else: :persistent_term.put(__MODULE__, true)
  end

  @doc "The checks of a function that is compiled with `opts`."
  @spec for_compiler(keyword()) :: t()
  def for_compiler(opts) do
    cond do
      opts[:checks] != nil -> parse!(opts[:checks])
      in_use?() or configured?() -> of_default_backend()
      true -> []
    end
  end

  @doc "Returns `result`, which the eager `op` gave for `args`, or raises if a check fails."
  @spec after_op(Value.tensor(), atom(), [term()]) :: Value.tensor()
  def after_op(result, op, args) do
    if in_use?(), do: Eager.verify!(of_default_backend(), op, args, result)
    result
  end

  @doc "Raises if a tensor is being made with checks that its ops would not get."
  @spec require_default!(keyword()) :: :ok
  def require_default!(opts) do
    if opts[:checks] != nil and parse!(opts[:checks]) -- of_default_backend() != [] do
      raise ArgumentError,
            ":checks is an option of the default backend, and not of one tensor. Give it to " <>
              "Nx.default_backend/1 or Nx.with_default_backend/2"
    end

    :ok
  end

  defp in_use?, do: :persistent_term.get(__MODULE__, false)

  # Nx initialises the configured backend when it first makes a tensor, which may be later than this.
  defp configured? do
    case Application.get_env(:nx, :default_backend) do
      {Backend, opts} -> Keyword.has_key?(opts, :checks)
      _ -> false
    end
  end

  defp of_default_backend do
    case Nx.default_backend() do
      {Backend, opts} -> parse!(opts[:checks])
      _ -> []
    end
  end

  defp parse!(nil), do: []

  defp parse!(checks) do
    if known?(checks),
      do: :lists.usort(checks),
      else: Options.refuse!(checks, :checks, "a list with any of :nan and :bounds")
  end

  defp known?([check | rest]), do: check in [:nan, :bounds] and known?(rest)
  defp known?(other), do: other == []
end
