defmodule Rexla.Backend do
  @moduledoc """
  An `Nx.Backend` that keeps tensors on one of Rexla's devices and runs each op there.

      config :nx, default_backend: Rexla.Backend
      Nx.default_backend({Rexla.Backend, client: :host})

  It takes the `:client` and `:device_id` options of `Rexla.Client`, and refuses unknown ones. An op
  runs on the GPU if any of its operands is there. Operands on the host, on another backend or on
  another node are copied to it, and those on another GPU raise. Nothing falls back to another backend.

  As the default backend it also takes `:checks`, which
  [finds the first NaN](troubleshooting.md#finding-the-first-nan) or index out of range.

  Inspecting a tensor shows its device, unless `config :rexla, add_backend_on_inspect: false`.
  """

  @behaviour Nx.Backend

  # No backend can meet the callbacks' types: they allow only tensor data that has no fields.
  @dialyzer :no_behaviours

  alias Nx.Defn.{Compiler, Expr}
  alias Nx.Tensor, as: T
  alias Rexla.Backend.Printing
  alias Rexla.{Buffer, Checks, Compat, Eager, Evaluated, Freed}
  alias Rexla.Idioms.LinearAlgebra.Signs
  alias Rexla.{Jit, Native, Options, Packing, Placement, Pointer, Remote, Stepwise, Value}

  @options [:client, :device_id, :checks]

  @enforce_keys [:buffer]
  defstruct [:buffer, :literal]

  @typedoc "`:literal` is the number that fills the tensor, if its type cannot hold that."
  @type t :: %__MODULE__{buffer: Buffer.t(), literal: number() | nil}

  @doc false
  @spec wrap(Value.tensor(), Buffer.t()) :: Value.tensor()
  def wrap(%T{} = template, buffer), do: %{template | data: %__MODULE__{buffer: buffer}}

  @impl true
  def init(opts) do
    Options.only!(opts, @options, "Rexla.Backend")
    Remote.client!(opts)
    Checks.init(opts)
    opts
  end

  ## Making tensors

  @impl true
  def from_binary(out, binary, opts),
    do: place(out, Packing.to_device(binary, Value.spec(out)), client!(opts))

  @impl true
  def constant(out, number, opts) do
    case Value.spec(out) do
      {type, {}} ->
        tensor = place(out, element(type, number), client!(opts))

        if Value.out_of_range?(number, type),
          do: put_in(tensor.data.literal, number),
          else: tensor

      {type, shape} ->
        run(:broadcast, out, [scalar(type, number), shape, []], client!(opts))
    end
  end

  @impl true
  def iota(out, axis, opts), do: run(:iota, out, [axis], client!(opts))

  @impl true
  def eye(out, opts), do: run(:eye, out, [], client!(opts))

  ## Reading, moving and freeing them

  @impl true
  def to_binary(tensor, limit), do: Remote.to_binary(tensor.data.buffer, limit: limit)

  @impl true
  defdelegate inspect(tensor, opts), to: Printing, as: :document

  @impl true
  def backend_copy(tensor, backend, opts) do
    name = if backend == Expr, do: "the tensor that is captured", else: "the tensor to copy"
    Freed.check!([{name, tensor}])
    copy(tensor, backend, opts)
  end

  defp copy(tensor, __MODULE__, opts),
    do: place(tensor, Placement.source(tensor), client!(opts))

  defp copy(tensor, Nx.Tensor, opts), do: copy(tensor, Nx.BinaryBackend, opts)

  # The expression keeps the tensor on its device, and the compiler passes it as an argument.
  defp copy(%T{shape: shape} = tensor, Expr, _opts) when shape != {} do
    args = [view(:backend_copy, tensor, tensor)]
    %{tensor | data: %Expr{id: make_ref(), op: :tensor, args: args, context: nil}}
  end

  defp copy(tensor, backend, opts),
    do: backend.from_binary(tensor, Remote.to_binary(tensor.data.buffer), opts)

  @impl true
  def backend_transfer(tensor, backend, opts) do
    if backend == __MODULE__ and client!(opts) == client(tensor) do
      Freed.check!([{"the tensor to transfer", tensor}])
      tensor
    else
      copy = backend_copy(tensor, backend, opts)
      backend_deallocate(tensor)
      copy
    end
  end

  @impl true
  def backend_deallocate(%T{data: %{buffer: buffer}} = tensor) do
    outcome = Remote.deallocate(buffer)
    Evaluated.Garbage.release(Buffer.bytes(Value.spec(tensor)))
    outcome
  end

  @impl true
  def to_batched(out, tensor, opts) do
    {size, total} = {elem(out.shape, 0), elem(tensor.shape, 0)}
    last_start = if opts[:leftover] == :repeat, do: total - 1, else: total - size

    Stream.map(0..last_start//size, fn
      start when start + size <= total ->
        Nx.slice_along_axis(tensor, start, size)

      start ->
        tail = Nx.slice_along_axis(tensor, start, total - start)
        Nx.concatenate([tail, Nx.slice_along_axis(tensor, 0, start + size - total)])
    end)
  end

  @impl true
  def from_pointer(pointer, type, shape, backend_opts, opts) do
    out = Nx.template(shape, type, Keyword.validate!(opts, [:names]))
    wrap(out, Pointer.to_buffer(pointer, {type, shape}, client!(backend_opts)))
  end

  @impl true
  def to_pointer(tensor, opts), do: Pointer.from_buffer(Buffer.stored(tensor.data.buffer), opts)

  ## Ops

  @impl true
  def reshape(out, tensor) do
    if number = Eager.literal(tensor),
      do: :reshape |> view(out, tensor) |> put_literal(number),
      else: reinterpret(:reshape, out, tensor)
  end

  @impl true
  def broadcast(out, tensor, shape, axes) do
    if number = Eager.literal(tensor),
      do: :broadcast |> Eager.run(out, [tensor, shape, axes]) |> put_literal(number),
      else: run(:broadcast, out, [tensor, shape, axes])
  end

  @impl true
  def squeeze(out, tensor, _axes), do: reinterpret(:squeeze, out, tensor)

  @impl true
  def bitcast(out, tensor), do: reinterpret(:bitcast, out, tensor)

  @impl true
  def slice(out, tensor, starts, lengths, strides) do
    :slice
    |> run(out, [tensor, run_time_starts(tensor, starts, lengths), lengths, strides])
    |> Checks.after_op(:slice, [tensor, starts, lengths, strides])
  end

  @impl true
  def put_slice(out, tensor, starts, update) do
    {_, shape} = Value.spec(update)

    :put_slice
    |> run(out, [tensor, run_time_starts(tensor, starts, Tuple.to_list(shape)), update])
    |> Checks.after_op(:put_slice, [tensor, starts, update])
  end

  @impl true
  def block(struct, out, args, body) do
    {tensors, rest} = Enum.split_while(args, &(not is_list(&1)))
    if expression?(out), do: Evaluated.Hint.count()

    # Only `Nx.Defn.Evaluator` passes expressions as `out`, and it may be running a gradient.
    if expression?(out) and Signs.free?(struct),
      do: jit(tensors, :nx, &Signs.evaluated(struct, hd(&1), body)),
      else: jit(tensors, author(struct), &Expr.block(struct, nil, &1 ++ rest, body))
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn -> Freed.operands(block_name(struct), args) end)
  end

  @impl true
  def reduce(out, tensor, initial, opts, fun),
    do: fold(:reduce, out, [tensor, initial], [opts, fun])

  @impl true
  def window_reduce(out, tensor, initial, window, opts, fun),
    do: fold(:window_reduce, out, [tensor, initial], [window, opts, fun])

  # Every other callback takes `out` and the op's arguments, and goes to its lowering.
  for {op, arity} <- Nx.Backend.behaviour_info(:callbacks),
      not Module.defines?(__MODULE__, {op, arity}) do
    [out | args] = Macro.generate_arguments(arity, __MODULE__)

    @impl true
    def unquote(op)(unquote(out), unquote_splicing(args)) do
      args = unquote(args)
      unquote(op) |> run(unquote(out), args) |> Checks.after_op(unquote(op), args)
    end
  end

  # Nx calls one of these first when it is given this module as a compiler.
  for {name, arity} <- Compiler.behaviour_info(:callbacks) do
    @doc false
    @spec unquote(name)(unquote_splicing(List.duplicate(quote(do: term()), arity))) :: no_return()
    def unquote(name)(unquote_splicing(List.duplicate(Macro.var(:_, nil), arity))) do
      raise ArgumentError,
            "Rexla.Backend is a backend, and was given as a compiler. Did you mean Rexla? " <>
              "Write compiler: Rexla, and backend: Rexla.Backend"
    end
  end

  # Nx does not call `init/1` for the option `:backend`.
  defp client!(opts) do
    Options.only!(opts, @options, "Rexla.Backend")
    Checks.require_default!(opts)
    Remote.client!(opts)
  end

  defp author(%module{}),
    do: if(String.starts_with?(Atom.to_string(module), "Elixir.Nx.Block."), do: :nx, else: :user)

  defp block_name(%module{}), do: module |> Module.split() |> List.last() |> Macro.underscore()

  @compile {:inline, run: 3, run: 4}
  defp run(op, out, args, client \\ nil)
  defp run(op, %T{data: %Expr{}} = out, args, client), do: Evaluated.run(op, out, args, client)
  defp run(op, out, args, client), do: Eager.run(op, out, args, client)

  # A stored tensor needs only a new handle.
  defp reinterpret(op, %T{data: %Expr{}} = out, %T{data: %{buffer: %{deferred: {_, _}}}} = a),
    do: Evaluated.run(op, out, [a], nil)

  defp reinterpret(op, out, tensor) do
    if expression?(out), do: Evaluated.Hint.count()
    view(op, out, tensor)
  end

  defp expression?(out) when tuple_size(out) > 0, do: expression?(elem(out, 0))
  defp expression?(out), do: match?(%T{data: %Expr{}}, out)

  defp fold(op, out, tensors, rest) do
    Freed.check!(Freed.operands(op, tensors))
    out = Compat.kept(out)
    rest = List.update_at(rest, -1, &Evaluated.Reducer.traceable/1)

    Stepwise.unless_traceable(op, out, tensors, rest, fn ->
      # The closure is the cache key, so it must not hold the data that Nx leaves in `out`.
      out = %{out | data: %Nx.TemplateBackend{}}
      jit(tensors, :user, &apply(Expr, op, [out | &1] ++ rest))
    end)
  end

  # An op that is given a function has to trace it.
  defp jit(tensors, author, fun) do
    literals = Enum.map(tensors, &Eager.literal/1)
    fun = if Enum.any?(literals), do: &fun.(with_constants(&1, literals)), else: fun
    Jit.op(fun, tensors, Placement.client_of(tensors), author)
  end

  defp with_constants(parameters, literals),
    do: Enum.zip_with(parameters, literals, &if(&2, do: Expr.constant(&1, &2, []), else: &1))

  defp client(tensor), do: tensor.data.buffer.client
  defp place(out, source, client), do: wrap(out, Buffer.place(source, Value.spec(out), client))

  # Shares the memory, under a handle that can be deallocated on its own.
  defp view(op, out, tensor) do
    place(Compat.kept(out), Placement.source(tensor), Placement.client_of([tensor]))
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn -> Freed.operands(op, [tensor]) end)
  end

  # Nx reshapes and broadcasts a number before it meets a vectorized tensor.
  defp put_literal(result, number), do: put_in(result.data.literal, number)

  defp scalar(type, number), do: plain(type, Packing.from_device(element(type, number), type))

  defp plain(type, bits),
    do: Nx.BinaryBackend.from_binary(%T{type: type, shape: {}, names: []}, bits, [])

  # One element, as a device holds it.
  defp element({:c, _} = type, %Complex{re: re, im: im}),
    do: element(Nx.Type.to_real(type), re) <> element(Nx.Type.to_real(type), im)

  defp element({:c, _} = type, number), do: element(type, %Complex{re: number, im: 0})
  defp element(type, %Complex{re: re}), do: element(type, re)
  defp element(type, number), do: Native.ok!(Native.scalar(type, Compat.constant(number, type)))

  # As arguments, starts stay out of the cache key: a loop over rows compiles once.
  defp run_time_starts(tensor, starts, lengths) do
    {_, shape} = Value.spec(tensor)

    Enum.zip_with([starts, lengths, Tuple.to_list(shape)], fn
      [_start, extent, extent] ->
        0

      [start, _, extent] when is_integer(start) ->
        plain({:s, 64}, <<start |> max(0) |> min(extent)::64-little>>)

      [start, _, _] ->
        start
    end)
  end
end
