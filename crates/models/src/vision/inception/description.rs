//! The network as a table, under torch-fidelity's names. The widths are the weight file's.

use sconce_runtime::ops::Reduction::{self, Max, Mean};

use self::Step::{Branches, Convolution, Pool};

pub(super) enum Step {
    /// With batch normalisation and ReLU after it.
    Convolution(&'static str, Window),
    Pool(Reduction, Window),
    /// Chains on one input, whose channels are joined. The name, if any, comes before those inside.
    Branches(&'static str, &'static [&'static [Step]]),
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    pub(super) kernel: [usize; 2],
    pub(super) stride: usize,
    /// Whether the grid is padded so that it keeps its size.
    pub(super) padded: bool,
}

const fn same(height: usize, width: usize) -> Window {
    Window { kernel: [height, width], stride: 1, padded: true }
}

const POINT: Window = same(1, 1);
const VALID: Window = Window { kernel: [3, 3], stride: 1, padded: false };
const HALVE: Window = Window { stride: 2, ..VALID };

const AVERAGED: &[Step] = &[Pool(Mean, same(3, 3)), Convolution("branch_pool", POINT)];
const POINTWISE: &[Step] = &[Convolution("branch1x1", POINT)];

const AT_35: &[&[Step]] = &[
    POINTWISE,
    &[Convolution("branch5x5_1", POINT), Convolution("branch5x5_2", same(5, 5))],
    &[
        Convolution("branch3x3dbl_1", POINT),
        Convolution("branch3x3dbl_2", same(3, 3)),
        Convolution("branch3x3dbl_3", same(3, 3)),
    ],
    AVERAGED,
];

const TO_17: &[&[Step]] = &[
    &[Convolution("branch3x3", HALVE)],
    &[
        Convolution("branch3x3dbl_1", POINT),
        Convolution("branch3x3dbl_2", same(3, 3)),
        Convolution("branch3x3dbl_3", HALVE),
    ],
    &[Pool(Max, HALVE)],
];

const AT_17: &[&[Step]] = &[
    POINTWISE,
    &[
        Convolution("branch7x7_1", POINT),
        Convolution("branch7x7_2", same(1, 7)),
        Convolution("branch7x7_3", same(7, 1)),
    ],
    &[
        Convolution("branch7x7dbl_1", POINT),
        Convolution("branch7x7dbl_2", same(7, 1)),
        Convolution("branch7x7dbl_3", same(1, 7)),
        Convolution("branch7x7dbl_4", same(7, 1)),
        Convolution("branch7x7dbl_5", same(1, 7)),
    ],
    AVERAGED,
];

const TO_8: &[&[Step]] = &[
    &[Convolution("branch3x3_1", POINT), Convolution("branch3x3_2", HALVE)],
    &[
        Convolution("branch7x7x3_1", POINT),
        Convolution("branch7x7x3_2", same(1, 7)),
        Convolution("branch7x7x3_3", same(7, 1)),
        Convolution("branch7x7x3_4", HALVE),
    ],
    &[Pool(Max, HALVE)],
];

const FORKED: &[Step] = &[
    Convolution("branch3x3_1", POINT),
    Branches("", &[&[Convolution("branch3x3_2a", same(1, 3))], &[Convolution("branch3x3_2b", same(3, 1))]]),
];
const FORKED_LATER: &[Step] = &[
    Convolution("branch3x3dbl_1", POINT),
    Convolution("branch3x3dbl_2", same(3, 3)),
    Branches("", &[&[Convolution("branch3x3dbl_3a", same(1, 3))], &[Convolution("branch3x3dbl_3b", same(3, 1))]]),
];

pub(super) const NETWORK: &[Step] = &[
    Convolution("Conv2d_1a_3x3", HALVE),
    Convolution("Conv2d_2a_3x3", VALID),
    Convolution("Conv2d_2b_3x3", same(3, 3)),
    Pool(Max, HALVE),
    Convolution("Conv2d_3b_1x1", POINT),
    Convolution("Conv2d_4a_3x3", VALID),
    Pool(Max, HALVE),
    Branches("Mixed_5b.", AT_35),
    Branches("Mixed_5c.", AT_35),
    Branches("Mixed_5d.", AT_35),
    Branches("Mixed_6a.", TO_17),
    Branches("Mixed_6b.", AT_17),
    Branches("Mixed_6c.", AT_17),
    Branches("Mixed_6d.", AT_17),
    Branches("Mixed_6e.", AT_17),
    Branches("Mixed_7a.", TO_8),
    Branches("Mixed_7b.", &[POINTWISE, FORKED, FORKED_LATER, AVERAGED]),
    // The released graph takes the maximum here, where its paper averages.
    Branches(
        "Mixed_7c.",
        &[POINTWISE, FORKED, FORKED_LATER, &[Pool(Max, same(3, 3)), Convolution("branch_pool", POINT)]],
    ),
    Pool(Mean, Window { kernel: [8, 8], ..VALID }),
];
