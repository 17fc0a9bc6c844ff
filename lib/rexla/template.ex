defmodule Rexla.Template do
  @moduledoc false
  # A container of tensors without their data, and the way back to one with buffers.

  alias Nx.Defn.{Composite, Expr}

  @spec new(term()) :: term()
  def new(container) do
    Composite.traverse(
      container,
      &%{Rexla.Compat.kept(Expr.tensor(&1)) | data: %Nx.TemplateBackend{}}
    )
  end

  @spec fill(term(), [Rexla.Buffer.t()]) :: term()
  def fill(template, buffers), do: Rexla.Tree.zip_with(template, buffers, &Rexla.Backend.wrap/2)
end
