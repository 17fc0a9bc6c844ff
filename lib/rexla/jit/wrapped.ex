defmodule Rexla.Jit.Wrapped do
  @moduledoc false
  # Functions that `jit/2`, `compile/3` or `shard_jit/3` returned. Nx has no way to ask for what is
  # inside one, so this reads its closure, and knows it by the function of `Nx.Defn` that made it.

  @doc "The function to trace, and the options that it was jitted with under `opts`."
  @spec unjit(function(), keyword()) :: {function(), keyword()}
  def unjit(fun, opts) do
    with {maker, captured} when maker in ["jit", "shard_jit"] <- closure(fun),
         {meshes, captured} = Enum.split_with(captured, &is_struct(&1, Nx.Mesh)),
         {[inner], [own]} when is_list(own) <- Enum.split_with(captured, &is_function/1) do
      unjit(inner, Keyword.merge(Enum.map(meshes, &{:mesh, &1}) ++ own, opts))
    else
      _ -> {fun, opts}
    end
  end

  @doc "Whether `fun` was compiled ahead of time. Raises if that was by another compiler."
  @spec compiled?(function()) :: boolean()
  def compiled?(fun) do
    case closure(fun) do
      {"compile", captured} ->
        Enum.any?(captured, &made_by?(&1, Rexla.Jit)) or
          raise ArgumentError,
                "the function was compiled by another compiler than Rexla. " <>
                  "Pass the function itself, or compile it with Rexla.compile/3"

      _ ->
        false
    end
  end

  defp closure(fun) do
    with true <- made_by?(fun, Nx.Defn.Compiler),
         {:env, [callback]} <- Function.info(fun, :env),
         true <- made_by?(callback, Nx.Defn) do
      maker(callback)
    else
      _ -> (made_by?(fun, Nx.Defn) or made_by?(fun, Rexla)) and maker(fun)
    end
  end

  defp maker(fun) do
    info = Function.info(fun)

    with ["-" <> maker, _] <- String.split(Atom.to_string(info[:name]), "/"),
         do: {maker, info[:env]}
  end

  defp made_by?(term, module),
    do: is_function(term) and Function.info(term, :module) == {:module, module}
end
