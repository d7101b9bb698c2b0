//! The launches of a training step, on a device that poses as a GPU and runs nothing.

use std::sync::{Arc, Mutex};

use vaddr::backend::{Backend, BoundArg, Buffer, Fence, Function, Place, Program, Queue};
use vaddr::{Addressing, Device, Error, Grid, KernelSupport, Param, Properties, RawHandle, Result};
use vaddr_caffe::{Action, TrainOptions};

use crate::Folder;

#[derive(Clone, Debug)]
struct Launch {
    name: String,
    items: usize,
    group_items: usize,
    /// The floats of its largest operand.
    elements: u64,
}

#[derive(Clone)]
struct Poser {
    most_group_items: u64,
    launches: Arc<Mutex<Vec<Launch>>>,
}

/// A buffer, a fence or a program.
struct Nothing;

struct Named(String);

// SAFETY: no command touches memory, and the library's host memory is initialised.
unsafe impl Backend for Poser {
    fn properties(&self) -> Properties {
        let mut properties = Properties::new("poser", Addressing::Pseudo);
        (properties.kernels, properties.is_cpu) = (KernelSupport::OpenClC, false);
        properties.max_group_items = Some(self.most_group_items);
        properties
    }

    fn create_buffer(&self, _: u64) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Nothing))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.clone()))
    }

    fn compile(&self, _: &str, _: &str) -> Result<Box<dyn Program>> {
        Ok(Box::new(Nothing))
    }
}

impl Buffer for Nothing {
    fn handle(&self) -> RawHandle {
        RawHandle(1)
    }
}

impl Fence for Nothing {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

impl Program for Nothing {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        Ok(Box::new(Named(name.into())))
    }
}

impl Function for Named {
    fn params(&self) -> Option<&[Param]> {
        None
    }
}

impl Queue for Poser {
    unsafe fn write(&self, _: Place, _: *const u8, _: usize) -> Result<Arc<dyn Fence>> {
        self.mark()
    }

    unsafe fn read(&self, _: *mut u8, _: Place, _: usize) -> Result<Arc<dyn Fence>> {
        self.mark()
    }

    unsafe fn fill(&self, _: Place, _: &[u8], _: u64) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(&self, _: Place, _: Place, _: u64) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let Named(name) = (kernel as &dyn std::any::Any).downcast_ref().unwrap();
        let floats = |arg: &BoundArg<'_>| {
            if let BoundArg::Pointer { len_bytes, .. } = arg { len_bytes / 4 } else { 0 }
        };
        self.launches.lock().unwrap().push(Launch {
            name: name.clone(),
            items: grid.items(),
            group_items: grid.local().unwrap().iter().product(),
            elements: args.iter().map(floats).max().unwrap(),
        });
        Ok(())
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Nothing))
    }

    fn wait_for(&self, _: &Arc<dyn Fence>) -> Result<()> {
        Ok(())
    }

    fn take_failures(&self, _: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// The start and the end of a ResNet, at a batch of 32.
fn launches_of_a_step(most_group_items: u64) -> Vec<Launch> {
    let net = "layer { type: 'Input' top: 'x' top: 'label' input_param { shape { dim: [32, 3, 224, 224] } shape { dim: 32 } } }
        layer { name: 'a' type: 'Convolution' bottom: 'x' top: 'a' convolution_param { num_output: 64 kernel_size: 7 stride: 2 pad: 3 } }
        layer { name: 'n' type: 'BatchNorm' bottom: 'a' top: 'a' }
        layer { type: 'Pooling' bottom: 'a' top: 'p' pooling_param { pool: MAX kernel_size: 3 stride: 2 } }
        layer { name: 'b' type: 'Convolution' bottom: 'p' top: 'b' convolution_param { num_output: 256 kernel_size: 1 } }
        layer { type: 'Pooling' bottom: 'b' top: 'q' pooling_param { pool: MAX kernel_size: 8 stride: 8 } }
        layer { name: 'c' type: 'InnerProduct' bottom: 'q' top: 'c' inner_product_param { num_output: 1000 } }
        layer { type: 'SoftmaxWithLoss' bottom: 'c' bottom: 'label' }";
    let (folder, poser) = (Folder::new(), Poser { most_group_items, launches: Arc::default() });
    let solver = folder.solver(
        net,
        "base_lr: 0.1 lr_policy: 'fixed' max_iter: 1 clip_gradients: 1 snapshot_after_train: false",
    );
    let device = Device::with_backend(&"poser".parse().unwrap(), Box::new(poser.clone())).unwrap();
    solver.unwrap().train(&[device], TrainOptions::default(), |_| Action::Continue).unwrap();
    poser.launches.lock().unwrap().clone()
}

#[test]
fn no_work_item_of_a_gpu_takes_much_and_no_launch_repeats_for_each_image_or_parameter() {
    let launches = launches_of_a_step(1024);
    let named = |name: &str| Vec::from_iter(launches.iter().filter(|it| it.name == name));
    for (name, most_elements) in
        [("unfold_elements", 1), ("unpool_pixels", 1), ("softmax_wide", 8), ("fold_slabs", 32)]
    {
        assert!(!named(name).is_empty(), "{name}");
        assert!(
            named(name).iter().all(|it| it.elements <= most_elements * it.items as u64),
            "{:?}",
            named(name)
        );
    }
    assert!(named("gemm_local").len() < 16, "{:?}", named("gemm_local"));
    // The levels of one tree over 13 million gradients.
    assert_eq!(named("reduce").len(), 3);
}

#[test]
fn a_gpu_with_small_groups_gets_no_larger_ones() {
    let launches = launches_of_a_step(128);
    assert!(
        launches.iter().any(|it| it.name == "gemm_local")
            && launches.iter().all(|it| it.group_items <= 128)
    );
}
