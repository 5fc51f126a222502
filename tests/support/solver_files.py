"""A bar of two unit cubes along x, as solvers write it. The fields `h` and `p` are x times the time."""

import h5py
import numpy as np
import pyvista
from scipy.io import netcdf_file

POINTS = np.array([(x, y, z) for z in (0, 1) for y in (0, 1) for x in (0, 1, 2)], float)
HEXAHEDRA = np.array([[0, 1, 4, 3, 6, 7, 10, 9], [1, 2, 5, 4, 7, 8, 11, 10]])
CENTRES = np.array([0.5, 1.5])
TIMES = (1, 3)
INLET = [0, 6, 9, 3]


def bar(time=TIMES[-1], cells=(0, 1)):
    grid = pyvista.UnstructuredGrid({pyvista.CellType.HEXAHEDRON: HEXAHEDRA}, POINTS)
    grid.point_data["h"], grid.cell_data["p"] = POINTS[:, 0] * time, CENTRES * time
    return grid.extract_cells(list(cells), pass_cell_ids=False, pass_point_ids=False)


def skin(grid):
    return grid.extract_surface(pass_pointid=False, pass_cellid=False, algorithm="dataset_surface")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def rows(values):
    return "".join(" ".join(map(str, np.atleast_1d(row))) + "\n" for row in values)


def index(path, sort, entries):
    return write(path, f'<VTKFile type="{sort}" version="1.0">\n<{sort}>{entries}</{sort}>\n</VTKFile>\n')


def pvtu(folder, time=TIMES[-1], ghosts=False):
    for rank in (0, 1):
        piece = bar(time, (0, 1) if ghosts else [rank])
        if ghosts:
            piece.cell_data["vtkGhostType"] = np.array([rank, 1 - rank], np.uint8)
            piece.cell_data["p"][1 - rank] = -99  # A solver need not keep its ghosts up to date.
        piece.save(folder / f"bar{time}_{rank}.vtu")
    pieces = "".join(f'<Piece Source="bar{time}_{rank}.vtu"/>' for rank in (0, 1))
    return index(folder / f"bar{time}.pvtu", "PUnstructuredGrid", pieces)


def pvd(folder):
    entries = "".join(f'<DataSet timestep="{time}" file="{pvtu(folder, time).name}"/>' for time in reversed(TIMES))
    return index(folder / "bar.pvd", "Collection", entries)


def structured(time=TIMES[-1]):
    grid = pyvista.StructuredGrid()
    grid.points, grid.dimensions = POINTS, (3, 2, 2)
    grid.point_data["h"], grid.cell_data["p"] = POINTS[:, 0] * time, CENTRES * time
    return grid


def vts(folder):
    structured().save(folder / "bar.vts")
    return folder / "bar.vts"


def vtm(folder):
    """With a block that holds both halves again, the boundary, and a slice."""
    boundary = pyvista.MultiBlock({"wall": skin(bar()), "cut": bar().slice("y")})
    blocks = pyvista.MultiBlock({"left": bar(cells=[0]), "boundary": boundary, "right": bar(cells=[1]), "all": bar()})
    blocks.field_data["mach"] = [0.8]
    blocks.save(folder / "bar.vtm")
    return folder / "bar.vtm"


def tecplot(folder):
    text = 'TITLE = "bar"\nVARIABLES = "x [m]", "y [m]", "z [m]", "h", "p"\n'
    for time in TIMES:
        text += f'ZONE T="fluid", NODES=12, ELEMENTS=2, ZONETYPE=FEBRICK, STRANDID=1, SOLUTIONTIME={time}\n'
        text += "DATAPACKING=BLOCK, VARLOCATION=([5]=CELLCENTERED)\n"
        text += rows([*POINTS.T, POINTS[:, 0] * time, CENTRES * time, *HEXAHEDRA + 1])
    return write(folder / "bar.dat", text)


def gmsh(folder):
    """Its tags run backwards and have gaps, and its boundary's face has no values."""
    tags = 100 - 2 * np.arange(12)
    text = f"$MeshFormat\n4.1 0 8\n$EndMeshFormat\n$Nodes\n1 12 78 100\n3 1 0 12\n{rows(tags)}{rows(POINTS)}$EndNodes\n"
    text += f"$Elements\n2 3 1 9\n2 1 3 1\n{rows([[1, *tags[INLET]]])}3 1 5 2\n"
    text += rows(np.column_stack([[9, 5], tags[HEXAHEDRA]])) + "$EndElements\n"
    for step, time in enumerate(TIMES):
        for sort, name, owners, values in (("Node", "h", tags, POINTS[:, 0]), ("Element", "p", [9, 5], CENTRES)):
            text += f'${sort}Data\n1\n"{name}"\n1\n{time}\n3\n{step}\n1\n{len(values)}\n'
            text += rows(sorted(zip(owners, values * time, strict=True))) + f"$End{sort}Data\n"
    return write(folder / "bar.msh", text)


def ensight(folder):
    def part(number, name, points, element, cells):
        head = f"part\n{number:10}\n{name}\ncoordinates\n{len(points):10}\n"
        corners = "".join("".join(f"{each + 1:10}" for each in cell) + "\n" for cell in cells)
        return f"{head}{numbers(points.T.ravel())}{element}\n{len(cells):10}\n{corners}"

    def numbers(values):
        return "".join(f"{value:12.5e}\n" for value in values)

    parts = part(1, "fluid", POINTS, "hexa8", HEXAHEDRA) + part(2, "inlet", POINTS[INLET], "quad4", [range(4)])
    write(folder / "bar.geo", f"bar\nbar\nnode id off\nelement id off\n{parts}")
    for step, time in enumerate(TIMES):
        values = (
            f"part\n{1:10}\ncoordinates\n{numbers(POINTS[:, 0] * time)}part\n{2:10}\ncoordinates\n{numbers([0] * 4)}"
        )
        write(folder / f"data/0{step}/h", f"h\n{values}")
        values = f"part\n{1:10}\nhexa8\n{numbers(CENTRES * time)}part\n{2:10}\nquad4\n{numbers([7])}"
        write(folder / f"data/0{step}/p", f"p\n{values}")
    return write(
        folder / "bar.case",
        "FORMAT\ntype: ensight gold\nGEOMETRY\nmodel: bar.geo\nVARIABLE\n"
        "scalar per node: 1 h data/**/h\nscalar per element: 1 p data/**/p\n"
        "TIME\ntime set: 1\nnumber of steps: 2\nfilename start number: 0\nfilename increment: 1\ntime values: 1 3\n",
    )


def exodus(folder, name="bar.e", cells=(0, 1), times=TIMES):
    """One block for each cell, with displacements, and a global variable `load`."""
    with netcdf_file(folder / name, "w", version=2) as file:

        def put(name, dimensions, values, kind="d", **attributes):
            for dimension, size in zip(dimensions, np.shape(values), strict=True):
                if dimension not in file.dimensions:
                    file.createDimension(dimension, size)
            variable = file.createVariable(name, kind, dimensions)
            variable[:] = np.asarray(values)
            for key, value in attributes.items():
                setattr(variable, key, value)

        def put_names(name, dimension, names):
            put(name, (dimension, "len_name"), np.array(names, "S33").view("S1").reshape(-1, 33), "c")

        file.api_version = file.version = np.float32(5.1)
        file.floating_point_word_size, file.file_size, file.title = 8, 1, "bar"
        for dimension, size in {"time_step": None, "num_dim": 3, "num_elem": len(cells), "len_string": 33}.items():
            file.createDimension(dimension, size)
        put("time_whole", ("time_step",), times)
        for axis, values in zip("xyz", POINTS.T, strict=True):
            put(f"coord{axis}", ("num_nodes",), values)
        put("eb_status", ("num_el_blk",), [1] * len(cells), "i")
        put("eb_prop1", ("num_el_blk",), np.add(cells, 1), "i")
        file.variables["eb_prop1"].name = "ID"
        put_names("eb_names", "num_el_blk", [("left", "right")[cell] for cell in cells])
        put_names("name_nod_var", "num_nod_var", ["h", "disp_x", "disp_y", "disp_z"])
        put_names("name_elem_var", "num_elem_var", ["p"])
        put_names("name_glo_var", "num_glo_var", ["load"])
        put("vals_glo_var", ("time_step", "num_glo_var"), np.outer(times, [10]))
        for number in range(1, 5):
            put(f"vals_nod_var{number}", ("time_step", "num_nodes"), np.outer(times, POINTS[:, 0]))
        for block, cell in enumerate(cells, start=1):
            shape = (f"num_el_in_blk{block}", f"num_nod_per_el{block}")
            put(f"connect{block}", shape, HEXAHEDRA[[cell]] + 1, "i", elem_type="HEX8")
            put(f"vals_elem_var1eb{block}", ("time_step", shape[0]), np.outer(times, CENTRES[cell]))
    return folder / name


def exodus_ranks(folder):
    """Two ranks, which went on in new files after a change of mesh."""
    for rank in (0, 1):
        exodus(folder, f"bar.e.2.{rank}", [rank], TIMES[:1])
        exodus(folder, f"bar.e-s002.2.{rank}", [rank], TIMES[1:])
    return folder / "bar.e.2.0"


def cgns(folder):
    def node(parent, name, label, values=None):
        group = parent.create_group(name, track_order=True)
        if isinstance(values, str):
            values = np.frombuffer(values.encode(), "i1")
        elif values is not None:
            values = np.asarray(values, "i4" if np.asarray(values).dtype == int else None)
        kind = (
            "MT"
            if values is None
            else {"int8": "C1", "int32": "I4", "float32": "R4", "float64": "R8"}[values.dtype.name]
        )
        for key, text, size in (("name", name, 33), ("label", label, 33), ("type", kind, 3)):
            group.attrs.create(key, text.encode(), dtype=f"S{size}")
        group.attrs["flags"] = np.ones(1, "i4")
        if values is not None:
            group[" data"] = values
        return group

    with h5py.File(folder / "bar.cgns", "w", track_order=True) as file:
        for key, text, size in (
            ("name", "HDF5 MotherNode", 33),
            ("label", "Root Node of HDF5 File", 33),
            ("type", "MT", 3),
        ):
            file.attrs.create(key, text.encode(), dtype=f"S{size}")
        file[" format"] = np.frombuffer(b"IEEE_LITTLE_32\0", "i1")
        node(file, "CGNSLibraryVersion", "CGNSLibraryVersion_t", np.array([3.4], "f4"))
        base = node(file, "Base", "CGNSBase_t", [3, 3])
        node(node(base, "Times", "BaseIterativeData_t", [2]), "TimeValues", "DataArray_t", np.array(TIMES, float))
        zone = node(base, "fluid", "Zone_t", [[3, 2, 2], [2, 1, 1], [0, 0, 0]])
        node(zone, "ZoneType", "ZoneType_t", "Structured")
        coordinates = node(zone, "GridCoordinates", "GridCoordinates_t")
        for axis, values in zip("XYZ", POINTS.T, strict=True):
            node(coordinates, f"Coordinate{axis}", "DataArray_t", values.reshape(2, 2, 3))
        for time in TIMES:
            solution = node(zone, f"Solution{time}", "FlowSolution_t")
            node(solution, "GridLocation", "GridLocation_t", "CellCenter")
            node(solution, "p", "DataArray_t", CENTRES.reshape(1, 1, 2) * time)
        pointers = np.array([f"Solution{time}".ljust(32) for time in TIMES], "S32").view("i1").reshape(-1, 32)
        node(node(zone, "ZoneIterativeData", "ZoneIterativeData_t"), "FlowSolutionPointers", "DataArray_t", pointers)
        inlet = node(node(zone, "ZoneBC", "ZoneBC_t"), "inlet", "BC_t", "FamilySpecified")
        node(inlet, "FamilyName", "FamilyName_t", "inflow")
        node(base, "inflow", "Family_t")
        node(inlet, "PointRange", "IndexRange_t", [[1, 1, 1], [1, 2, 2]])
    return folder / "bar.cgns"


def _foam_case(root, cells, times):
    def put(name, sort, body):
        header = f"FoamFile\n{{\nversion 2.0;\nformat ascii;\nclass {sort};\nobject {name.rpartition('/')[2]};\n}}\n"
        write(root / name, header + body + "\n")

    def listed(items):
        return f"{len(items)}\n(\n" + "".join(f"{item}\n" for item in items) + ")"

    sides = [(0, 4, 7, 3), (1, 2, 6, 5), (0, 1, 5, 4), (3, 7, 6, 2), (0, 3, 2, 1), (4, 5, 6, 7)]
    inner, seam = ([(0, 1)], []) if len(cells) == 2 else ([], [(0, 1 - cells[0])])
    outer = [(owner, side) for owner, cell in enumerate(cells) for side in range(6) if side != 1 - cell]
    used, corners = np.unique(HEXAHEDRA[list(cells)], return_inverse=True)
    faces = [corners.reshape(-1, 8)[owner, sides[side]] for owner, side in inner + outer + seam]
    put("constant/polyMesh/points", "vectorField", listed([f"({x} {y} {z})" for x, y, z in POINTS[used]]))
    put("constant/polyMesh/faces", "faceList", listed([f"4({a} {b} {c} {d})" for a, b, c, d in faces]))
    put("constant/polyMesh/owner", "labelList", listed([owner for owner, _ in inner + outer + seam]))
    put("constant/polyMesh/neighbour", "labelList", listed([1] * len(inner)))
    wall = f"wall {{ type wall; inGroups 1(walls); nFaces {len(outer)}; startFace {len(inner)}; }}"
    between = "between { type processor; nFaces 1; startFace 5; }"
    put("constant/polyMesh/boundary", "polyBoundaryMesh", listed([wall] + [between] * len(seam)))
    put("system/controlDict", "dictionary", "startTime 0; endTime 3; deltaT 1; writeControl timeStep; writeInterval 1;")
    for time in times:
        inside = f"internalField nonuniform List<scalar> {listed(CENTRES[list(cells)] * time)};"
        patches = "wall { type fixedValue; value uniform 7; }\nbetween { type processor; value uniform 0; }"
        boundary = f"boundaryField\n{{\n{patches}\n}}"
        put(f"{time}/p", "volScalarField", f"dimensions [0 2 -2 0 0 0 0];\n{inside}\n{boundary}")


def openfoam(folder, decomposed=False):
    _foam_case(folder, (0, 1), (0, 1) if decomposed else (0, *TIMES))
    for rank in (0, 1) if decomposed else ():
        _foam_case(folder / f"processor{rank}", [rank], TIMES)
    (folder / "constant/triSurface").mkdir()
    skin(bar()).triangulate().save(folder / "constant/triSurface/bar.stl")
    return write(folder / "bar.foam", "")


WRITERS = {
    "pvtu": pvtu,
    "pvtu with ghosts": lambda folder: pvtu(folder, ghosts=True),
    "pvd": pvd,
    "vts": vts,
    "vtm": vtm,
    "tecplot": tecplot,
    "gmsh": gmsh,
    "ensight": ensight,
    "exodus": exodus,
    "exodus on ranks": exodus_ranks,
    "cgns": cgns,
    "openfoam": openfoam,
    "decomposed openfoam": lambda folder: openfoam(folder, decomposed=True),
}
