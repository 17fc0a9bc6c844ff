defmodule Rexla.Compat do
  @moduledoc false
  # What is peculiar to the supported versions of Nx. Hooks are `:token` and `:attach_token` nodes
  # in Nx 0.12, `:hook` nodes in 0.13, and `:io_call` nodes after that, when tensors also gain the
  # mark of `Nx.donatable/1`.

  alias Nx.Defn.Expr

  @typedoc "A hook's name, its default callback, and the container that it is given."
  @type hook :: {atom(), function() | nil, term()}

  defguard is_hook(op) when op in [:token, :attach_token, :hook, :io_call]

  @doc "Whether the caller lets a compiled function consume the tensor."
  @spec donated?(struct()) :: boolean()
  def donated?(tensor), do: match?(%{donatable?: true}, tensor)

  @doc "Takes that mark off. Nx copies it to a result from an operand, but nobody gave the result away."
  @spec kept(tensor) :: tensor when tensor: struct()
  def kept(%{donatable?: true} = tensor), do: %{tensor | donatable?: false}
  def kept(tensor), do: tensor

  @doc """
  The number that Nx means by a constant of this type.

  `Nx.Random.normal` takes the float after -1 from f16's format for bf16 too, and counts on its being
  truncated. Rounded, it is -1, and one draw in 128 is `erf_inv(-1)`, an infinity.
  """
  @spec constant(term(), Nx.Type.t()) :: term()
  def constant(-0.99951171875, {:bf, 16}), do: -0.99609375
  def constant(number, _type), do: number

  @doc """
  Reads a hook node as three steps, in order: a container to evaluate for its effects, the
  container that is the node's value, and the hooks to call.
  """
  @spec hook_steps(struct()) :: {term(), term(), [hook()]}
  def hook_steps(%Expr{op: :attach_token, args: [token, value]}), do: {token, value, []}

  def hook_steps(%Expr{op: :token, args: [token]}),
    do:
      {{}, {}, for(hook <- Enum.reverse(token.hooks), do: {hook.name, hook.callback, hook.expr})}

  def hook_steps(%Expr{args: [value, spec | _]}), do: {{}, value, [hook(spec, value)]}

  defp hook({:token_hook, data, spec}, _value), do: hook(spec, data)
  defp hook({:named, name, callback}, data), do: {name, callback, data}
  defp hook({:fn, callback}, data), do: {nil, callback, data}
end
