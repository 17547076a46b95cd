/* Written by neuroevo: the memory of Arm's MPS2 board (AN385). */
MEMORY
{
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}

ENTRY(start)

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : { *(.data*) } > RAM
    .bss (NOLOAD) : ALIGN(8) { zeroed_start = .; *(.bss*) *(COMMON) . = ALIGN(4); zeroed_end = .; } > RAM
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
}

ASSERT(SIZEOF(.data) == 0, "start() copies no variables from flash, so each must begin as zero")
